"""An operator's methods on JAX's arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tvmops.errors import InvalidArgumentError
from tvmops.integrations.jax.primitives import PrimitiveCall
from tvmops.runtime.arguments import accept_untyped
from tvmops.runtime.arrays import HOST, as_array
from tvmops.runtime.differentiable import Arrays, Differentiable, Options, Wrt
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.options import check_options
from tvmops.runtime.signature import Input
from tvmops.runtime.upstreams import check_count, check_upstream

Args = tuple[Any, ...]


def call(subject: Any, args: Args, kwargs: Options) -> Any:
    if kwargs.get("out") is not None:
        return _operator(subject, args)._call(args, kwargs)
    own, arrays = _bound(subject, args, kwargs)
    return own.returned(arrays, own.value(arrays))


def vjp(subject: Any, args: Args, kwargs: Options, wrt: Wrt) -> tuple[Any, Any]:
    own, arrays = _bound(subject, args, kwargs)
    name, positions = own.operator.__name__, own.operator._positions(wrt)
    value = own.returned(arrays, results := own.value(arrays))

    def like(upstream: Any, result: Any) -> Any:
        if upstream is None or result.dtype.name not in FLOATS:
            return None
        upstream = jnp.asarray(upstream, None if hasattr(upstream, "dtype") else result.dtype)
        check_upstream(name, upstream, HOST, result.shape)
        return jnp.broadcast_to(upstream, result.shape)

    def pullback(upstream: Any = None) -> Any:
        if upstream is not None and isinstance(value, tuple):
            check_count(name, "upstream", upstream, len(value), "None for 0")
        else:
            upstream = [1.0 if upstream is None else upstream] * len(results)
        found = own.gradients(arrays, list(map(like, upstream, results)), positions)
        return tuple(found) if isinstance(wrt, tuple | list) else found[0]

    return value, pullback


def value_and_grad(
    subject: Any, args: Args, kwargs: Options, wrt: Wrt, upstream: Any, out: Any
) -> tuple[Any, Any]:
    if out is not None:
        operator = _operator(subject, args)
        given = operator._named(operator._bind(args, kwargs)[1])  # They are now NumPy's.
        return operator.value_and_grad(**given, **kwargs, wrt=wrt, upstream=upstream, out=out)
    value, pullback = vjp(subject, args, kwargs, wrt)
    return value, pullback(upstream)


def jvp(subject: Any, args: Args, kwargs: Options, tangents: Mapping[int, Any]) -> tuple[Any, Any]:
    own, arrays = _bound(subject, args, kwargs)
    moving = {
        place: jnp.asarray(x, arrays[place].dtype) for place, x in tangents.items() if x is not None
    }

    def function(moved: Mapping[int, Any]) -> Any:
        return own.value([moved.get(place, array) for place, array in enumerate(arrays)])

    values, moved = jax.jvp(function, ({place: arrays[place] for place in moving},), (moving,))
    moved = [
        t if value.dtype.name in FLOATS else None for value, t in zip(values, moved, strict=True)
    ]
    return own.returned(arrays, values), own.returned(arrays, moved)


def _operator(subject: Any, args: Args) -> Differentiable[...]:
    """`transform` comes with its function."""
    return subject[0]._operator(subject[1], len(args)) if isinstance(subject, tuple) else subject


def _bound(subject: Any, args: Args, kwargs: Options) -> tuple[PrimitiveCall, Arrays]:
    operator, options = _operator(subject, args), {n: v for n, v in kwargs.items() if n != "out"}
    values, name = operator._inputs(args, options), operator.__name__
    for traced in (n for n, value in options.items() if isinstance(value, jax.core.Tracer)):
        raise InvalidArgumentError(
            f"{name}: {traced} is traced, but an option must be a Python value. Name it in "
            "jax.jit's static_argnames, or declare it as an input."
        )
    typed = [v for v in (values[operator._leader], *values) if hasattr(v, "dtype")]

    def as_jax(spec: Input, value: Any) -> Any:
        if value is None or isinstance(value, jax.Array):
            return value
        if isinstance(value, list | tuple | float | int):
            value = accept_untyped(name, spec, value, HOST, typed)
        array = as_array(name, spec.name, value)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else None
        if narrow and (array.astype(narrow) != array).any():
            raise InvalidArgumentError(
                f"{name}: {spec.name} has a value that does not fit JAX's {narrow}."
            )
        return jnp.asarray(array)

    arrays = list(map(as_jax, operator._signature.inputs, values))
    options = check_options(operator._signature, options)
    return PrimitiveCall(operator._as_one_kernel(), options, operator._fingerprint()), arrays
