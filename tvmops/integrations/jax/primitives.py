"""Two primitives, an operator's value and its gradients, with the rules of every transformation.

With T the operator of the tangents, the gradients' product with a direction c is the upstream's
with T(x, c). So each rule gives one of the two again, for the operator or for T.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from tvmops.errors import UnavailableError
from tvmops.integrations.batching import Batch
from tvmops.integrations.jax.ffi import layouts_of, native_call
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.derived import Tangent
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.signature import Signature


@dataclass(frozen=True, eq=False)
class PrimitiveCall:
    """A primitive's parameter. It has the `gradients` of `wrt`, or else the value.

    The operands are those inputs, and then upstreams, that are `given`. Its `subject` is an
    operator, or the call that it is the tangent of. `jax.grad` only transposes such a tangent, so
    that one's operator is not derived before it is needed.
    """

    subject: Any
    options: Options
    fingerprint: Hashable  # The operator's when it was called. JAX lowers the call later.
    wrt: Positions = ()
    given: tuple[bool, ...] = ()

    @property
    def base(self) -> "PrimitiveCall | None":
        return self.subject if isinstance(self.subject, PrimitiveCall) else None

    @cached_property
    def operator(self) -> Any:
        return self.base.operator._derive(Tangent()) if self.base else self.subject

    @cached_property
    def signature(self) -> Signature:
        return Tangent().signature(self.base.signature) if self.base else self.subject._signature

    @cached_property
    def _key(self) -> Hashable:
        """Operators that share their plans are the same, though `transform` makes one each call."""
        subject = self.base or (id(self.subject._plans), self.fingerprint)
        return subject, repr(self.options), self.wrt, self.given

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PrimitiveCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self.signature.name

    def value(self, arrays: Arrays) -> Arrays:
        return self._bind(VALUE, arrays, ())

    def gradients(self, arrays: Arrays, upstreams: Arrays, wrt: Positions) -> Arrays:
        return self._bind(GRADIENTS, [*arrays, *upstreams], wrt)

    def _bind(self, primitive: Any, operands: Arrays, wrt: Positions) -> Arrays:
        call = replace(self, wrt=wrt, given=tuple(x is not None for x in operands))
        given = [x for x in operands if x is not None]
        # Inside shard_map, the transpose of this cast adds up a shared input's gradient.
        varying = frozenset().union(*map(_varying, given))
        given = [
            jax.lax.pcast(x, tuple(varying - _varying(x)), to="varying") if varying else x
            for x in given
        ]
        return primitive.bind(*given, call=call)

    def along(
        self, arrays: Arrays, directions: Mapping[int, Any]
    ) -> tuple["PrimitiveCall", Arrays]:
        """Return the call of T, and its inputs."""
        inputs = self.operator._tangent_inputs(arrays, directions, jnp.zeros_like)
        base = PrimitiveCall(self.subject, self.options, self.fingerprint)
        return replace(base, subject=base), inputs

    def mapped(self, batch: Batch) -> "PrimitiveCall":
        return PrimitiveCall(batch.operator, batch.options, self.fingerprint)

    def lowered(self, operands: Arrays, gpus: Sequence[Gpu] = ()) -> Arrays:
        self.operator._check_unchanged(self.fingerprint)
        return native_call(self.operator, self.options, self.wrt, *self.split(operands), gpus)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the inputs and the upstreams, with None for those that are not given."""
        rest, count = iter(operands), len(self.signature.inputs)
        every = [next(rest) if given else None for given in self.given]
        return every[:count], every[count:]

    def joined(self, every: Arrays) -> list[Any]:
        return [x for x, given in zip(every, self.given, strict=True) if given]

    def layouts(self, arrays: Arrays) -> tuple[list[Any], bool]:
        if self.base:
            return self.base.layouts(arrays[: len(self.base.signature.inputs)])
        return self.operator._result_layouts(
            lambda: None, layouts_of(arrays), self.options, self.wrt
        )

    def returned(self, arrays: Arrays, results: Arrays) -> Any:
        return tuple(results) if self.layouts(arrays)[1] else results[0]


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _beside(operand: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return the type of a result, which varies over the same devices as the operands."""
    mesh = jax.sharding.NamedSharding(operand.sharding.mesh, jax.sharding.PartitionSpec())
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return jax.core.ShapedArray(
        shape, dtype, sharding=mesh, manual_axis_type=operand.manual_axis_type
    )


def _present(items: Arrays) -> dict[int, Any]:
    return {n: x for n, x in enumerate(items) if x is not None and type(x) is not ad.Zero}


def _unknown(items: Arrays) -> Positions:
    return tuple(n for n, x in enumerate(items) if ad.is_undefined_primal(x))


def _at_zero(items: Arrays) -> list[Any]:
    """Return operands with zeros for the unknown ones, in which the call is linear."""
    return [
        jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in items
    ]


def _moved_inputs(call: PrimitiveCall, places: Positions) -> Positions | None:
    """Return the base's inputs whose tangents those are, if all are."""
    specs = call.base.signature.inputs if call.base else ()
    moved = [n for n, spec in enumerate(specs) if spec.differentiable]
    fits = call.base and places and min(places) >= len(specs)
    return tuple(moved[n - len(specs)] for n in places) if fits else None


def _zero(like: Any) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


def _cotangents(call: PrimitiveCall, operands: Arrays, found: Mapping[int, Any]) -> list[Any]:
    own = zip(call.joined([found.get(n) for n in range(len(call.given))]), operands, strict=True)
    return [None if x is None else x.astype(operand.aval.dtype) for x, operand in own]


def _value_shapes(*operands: Any, call: PrimitiveCall) -> list[Any]:
    layouts, _ = call.layouts(call.split(operands)[0])
    return [_beside(operands[0], *layout) for layout in layouts]


def _value_jvp(operands: Arrays, tangents: Arrays, *, call: PrimitiveCall) -> tuple[Arrays, Arrays]:
    results = VALUE.bind(*operands, call=call)
    tangent, inputs = call.along(call.split(operands)[0], _present(call.split(tangents)[0]))
    moved = tangent.value(inputs)
    return results, [t if t.dtype.name in FLOATS else _zero(t) for t in moved]


def _value_transpose(cotangents: Arrays, *operands: Any, call: PrimitiveCall) -> list[Any]:
    arrays, upstreams = (
        call.split(operands)[0],
        [None if type(u) is ad.Zero else u for u in cotangents],
    )
    if not _present(upstreams):
        return [None] * len(operands)
    if (moved := _moved_inputs(call, wrt := _unknown(arrays))) and call.base:
        found = call.base.gradients(arrays[: len(call.base.signature.inputs)], upstreams, moved)
    else:
        found = call.gradients(_at_zero(arrays), upstreams, wrt)
    return _cotangents(call, operands, dict(zip(wrt, found, strict=True)))


def _batch(operands: Arrays, places: Arrays, call: PrimitiveCall) -> Batch:
    size = next(x.shape[at] for x, at in zip(operands, places, strict=True) if at is not None)
    arrays, own = call.split(operands)[0], call.split(places)[0]
    return Batch(jnp, call.operator, call.options, arrays, own, size, call.wrt)


def _value_vmap(
    operands: Arrays, places: Arrays, *, call: PrimitiveCall
) -> tuple[Arrays, list[int]]:
    batch = _batch(operands, places, call)
    results = batch.results(call.mapped(batch).value(batch.inputs))
    return results, [0] * len(results)


def _gradient_shapes(*operands: Any, call: PrimitiveCall) -> list[Any]:
    call.layouts(arrays := call.split(operands)[0])
    return [_beside(arrays[n], arrays[n].shape, arrays[n].dtype) for n in call.wrt]


def _gradients_jvp(
    operands: Arrays, tangents: Arrays, *, call: PrimitiveCall
) -> tuple[Arrays, Arrays]:
    (arrays, upstreams), (of_arrays, of_upstreams) = call.split(operands), call.split(tangents)
    parts = []
    if moved := _present(of_upstreams):
        parts.append(call.gradients(arrays, list(map(moved.get, range(len(upstreams)))), call.wrt))
    if moved := _present(of_arrays):
        tangent, inputs = call.along(arrays, moved)
        parts.append(tangent.gradients(inputs, upstreams, call.wrt))
    return GRADIENTS.bind(*operands, call=call), [
        sum(own[1:], own[0]) for own in zip(*parts, strict=True)
    ]


def _gradients_transpose(cotangents: Arrays, *operands: Any, call: PrimitiveCall) -> list[Any]:
    arrays, upstreams = call.split(operands)
    if not (directions := {call.wrt[n]: c for n, c in _present(cotangents).items()}):
        return [None] * len(operands)
    if not (wrt := _unknown(arrays)):
        tangent, inputs = call.along(arrays, directions)
        moved = tangent.value(inputs)
        return _cotangents(call, operands, {len(arrays) + n: moved[n] for n in _unknown(upstreams)})
    count = len(call.base.signature.inputs) if call.base else 0
    if (own := _moved_inputs(call, wrt)) and call.base and max(call.wrt) < count:
        tangent, inputs = call.base.along(arrays[:count], directions)  # A Hessian is symmetric.
    else:
        own, (tangent, inputs) = wrt, call.along(_at_zero(arrays), directions)
    found = tangent.gradients(inputs, upstreams, own)
    return _cotangents(call, operands, dict(zip(wrt, found, strict=True)))


def _gradients_vmap(
    operands: Arrays, places: Arrays, *, call: PrimitiveCall
) -> tuple[Arrays, list[int]]:
    batch = _batch(operands, places, call)
    upstreams = batch.upstreams(call.split(operands)[1], call.split(places)[1])
    found = call.mapped(batch).gradients(batch.inputs, upstreams, call.wrt)
    return list(map(batch.gradient, call.wrt, found)), [0] * len(found)


def _on_the_cpu(*operands: Any, call: PrimitiveCall) -> Arrays:
    return call.lowered(operands)


def _on_cuda(*operands: Any, call: PrimitiveCall) -> Arrays:
    return call.lowered(operands, local_gpus(call.signature.name))


def local_gpus(operator: str) -> list[Gpu]:
    return [find_gpu(operator, own.local_hardware_id) for own in jax.local_devices(backend="cuda")]


def _elsewhere(context: Any, *operands: Any, call: PrimitiveCall) -> None:
    raise UnavailableError(f"{call.operator.__name__}: it runs only on the CPU and on CUDA.")


def _primitive(name: str, shapes: Any, jvp: Any, transpose: Any, vmap: Any) -> Any:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(shapes)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = vmap
    mlir.register_lowering(primitive, _elsewhere)
    mlir.register_lowering(primitive, mlir.lower_fun(_on_the_cpu), platform="cpu")
    mlir.register_lowering(primitive, mlir.lower_fun(_on_cuda), platform="cuda")
    return primitive


VALUE = _primitive("tvmops", _value_shapes, _value_jvp, _value_transpose, _value_vmap)
GRADIENTS = _primitive(
    "tvmops_gradients", _gradient_shapes, _gradients_jvp, _gradients_transpose, _gradients_vmap
)
