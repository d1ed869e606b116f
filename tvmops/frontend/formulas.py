"""A variant as a function: read from its trace, or derived from another operator's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tvmops.frontend.reader import Reader
from tvmops.frontend.recording import STORED_AS, UNROUNDED
from tvmops.frontend.trace import trace
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Buffer, Node, Stride, argument, axes_of, axis, const
from tvmops.passes.inline import inlined
from tvmops.passes.simplify import simplified
from tvmops.runtime.call_spec import Requirement, StageSize
from tvmops.runtime.derived import Mapped, Step, Tangent
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.parameters import layout_parameters, result_slot
from tvmops.runtime.signature import Input, Signature, size_slot
from tvmops.runtime.variant import Variant
from tvmops.transforms.jvp import jvp
from tvmops.transforms.vmap import vmap


@dataclass(frozen=True)
class Formulas:
    """`inputs` and their `axes` go by name."""

    function: Function
    inputs: dict[str, Buffer]
    axes: dict[str, tuple[str, ...]]
    is_tuple: bool
    required: tuple[tuple[Node, Requirement], ...]
    extents: tuple[StageSize, ...]


def formulas_of(
    signature: Signature, parts: Mapping[str, Any], variant: Variant, rounds: bool
) -> Formulas:
    if "derived" in parts:
        return _derived(signature, variant, rounds, *parts["derived"])
    traced, real = trace(signature, parts, variant), variant.compute_type
    reader = Reader(real, traced.scalars, traced.recording, rounds)
    shapes, types, inputs = list(map(reader.shape, traced.results)), dict(variant.types), {}
    for spec in (spec for spec in signature.inputs if spec.name in types):
        plain = _input(signature, spec, types[spec.name], reader.shape(traced.inputs[spec.name]))
        # A loss's gradient may be written over its scores, and a user's result over any input.
        of_user = signature.result is None and not variant.gradients and plain.shape in shapes
        reusable = spec is signature.leader if signature.is_loss else of_user
        inputs[spec.name] = replace(plain, reusable=reusable)
        reader.define(traced.inputs[spec.name], inputs[spec.name])
    results, usual = [], real if signature.is_loss else variant.dtype
    for number, (tensor, shape) in enumerate(zip(traced.results, shapes, strict=True)):
        value = reader.element(tensor, axes := axes_of(shape))
        dtype = _result_type(tensor, value, usual, real, rounds)
        results.append(Stage(array(signature, result_slot(number), dtype, shape), axes, value))
    function, required = reader.function(results), reader.requirements()
    return Formulas(function, inputs, traced.axes, traced.is_tuple, required, reader.extents())


def _derived(
    signature: Signature,
    variant: Variant,
    rounds: bool,
    step: Step,
    base: Signature,
    parts: Mapping[str, Any],
) -> Formulas:
    types, specs = dict(variant.types), {spec.name: spec for spec in signature.inputs}
    names = {spec.name for spec in base.inputs}
    floats = (s.name for s in base.inputs if s.differentiable and types.get(s.name) in FLOATS)
    own = replace(
        variant,
        types=tuple(pair for pair in variant.types if pair[0] in names),
        gradients=tuple(floats),  # So that the hand-written ones are read.
        pattern=tuple(tuple(n for n in held if n in names) for held in variant.pattern),
    )
    read = formulas_of(base, parts, own, rounds)
    inputs, axes = dict(read.inputs), dict(read.axes)
    if isinstance(step, Mapped):
        batch = axis(argument(size_slot(name := step.axis(base))))
        for each, old in read.inputs.items():
            mapped = each in step.inputs
            shape = (batch.extent,) * mapped + old.shape
            inputs[each] = _input(signature, specs[each], old.dtype, shape)
            axes[each] = (name,) * mapped + axes[each]
        function = vmap(read.function, {read.inputs[n]: inputs[n] for n in inputs}, batch)
        return replace(read, function=function, inputs=inputs, axes=axes)
    tangents = {}
    for each, spec in Tangent.inputs(base).items():
        if spec.name in types:
            tangent = _input(signature, spec, types[spec.name], inputs[each].shape)
            tangents[inputs[each]], inputs[spec.name], axes[spec.name] = (
                tangent,
                tangent,
                axes[each],
            )
    # The stable forms have the stable slopes.
    function = jvp(simplified(inlined(read.function)), tangents, variant.compute_type)
    return replace(read, function=function, inputs=inputs, axes=axes)


def array(signature: Signature, name: str, dtype: str, shape: tuple[Node, ...]) -> Buffer:
    return Buffer(name, dtype, shape, interleaved=signature.has_axis and len(shape) == 2)


def _input(signature: Signature, spec: Input, dtype: str, shape: tuple[Node, ...]) -> Buffer:
    plain = array(signature, spec.name, dtype, shape)
    return replace(plain, strides=_strides(spec, plain))


def _result_type(tensor: Any, value: Node, usual: str, real: str, rounds: bool) -> str:
    tag = str(tensor.op.tag)
    if tag.startswith(STORED_AS):
        dtype = tag.removeprefix(STORED_AS)
        return dtype if rounds or dtype not in FLOATS else real
    if value.dtype not in FLOATS:
        return value.dtype
    return real if tag == UNROUNDED else usual


def _strides(spec: Input, buffer: Buffer) -> tuple[Stride, ...]:
    """Return the strides that a call gives. Inputs that broadcast, and hard labels, are dense."""
    if len(buffer.shape) < 2 or len(buffer.shape) != len(spec.axes):
        return ()
    given = {(p.role, p.number): argument(p.name) for p in layout_parameters(spec)}
    jumps = tuple((given[key], given["jump", key[1]]) for key in given if key[0] == "run")
    leading = enumerate(spec.axes[:-1])
    strides = (Stride(given["stride", n], jumps if axis[0] == "*" else ()) for n, axis in leading)
    return *strides, Stride(const(1))
