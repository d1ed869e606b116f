"""Runs a declaration on placeholders, to get one variant's TE tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from tvmops.errors import UnsupportedError
from tvmops.frontend.mistakes import users_code
from tvmops.frontend.recording import Recording
from tvmops.frontend.tensors import as_results, is_expression, kind_of, with_gradient
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX
from tvmops.runtime.signature import BROADCAST_AXES, Signature, size_slot
from tvmops.runtime.variant import Variant


@dataclass(frozen=True)
class Trace:
    """A variant in TE. Variables and placeholders go by their kernel arguments' names."""

    scalars: dict[str, Any]
    inputs: dict[str, Any]
    axes: dict[str, tuple[str, ...]]
    results: tuple[Any, ...]
    is_tuple: bool
    recording: Recording


def trace(signature: Signature, parts: Mapping[str, Any], variant: Variant) -> Trace:
    types, real = dict(variant.types), variant.compute_type
    named = (axis for axis in signature.axes if not axis.isdigit())
    scalars = {size_slot(axis): te.var(axis.lstrip("*"), INDEX) for axis in named}
    inputs, axes = {}, {}
    for spec in (spec for spec in signature.inputs if spec.name in types):
        name, dtype = spec.name, types[spec.name]
        held = zip(BROADCAST_AXES, variant.pattern, strict=False)
        axes[name] = spec.axes_for(dtype) + tuple(axis for axis, names in held if name in names)
        shape = [
            tirx.IntImm(INDEX, int(a)) if a.isdigit() else scalars[size_slot(a)] for a in axes[name]
        ]
        inputs[name] = te.placeholder(shape, seen_as(dtype, real), name)
    for option in signature.options:
        if not option.is_choice and (not option.is_switch or option.name in variant.given):
            scalars[option.name] = te.var(option.name, real if option.kind == "float" else INDEX)

    arrays, keywords = arguments(signature, inputs, scalars | dict(variant.choices))
    recording = Recording(real, bool(variant.gradients))
    with users_code(recording):
        if signature.broadcasts:
            shape = [scalars[size_slot(axis)] for axis in BROADCAST_AXES[: len(variant.pattern)]]

            def elements(point: tuple[Any, ...]) -> list[Any]:
                indexed = list(zip(point, variant.pattern, strict=True))
                return [x(*(i for i, names in indexed if n in names)) for n, x in inputs.items()]

            returned = elementwise(
                lambda point: parts["body"](*elements(point), **keywords), shape, real
            )
        else:
            returned = parts["body"](*arrays, **keywords)
        results = as_results(returned)
        if variant.gradients and "gradient" in parts:
            call = with_gradient(
                recording,
                parts["gradient"],
                returned,
                (arrays, keywords),
                inputs,
                variant.gradients,
            )
            results = call.outputs
    return Trace(scalars, inputs, axes, results, isinstance(returned, tuple), recording)


def seen_as(dtype: str, real: str) -> str:
    """Return the type in which a body sees an array."""
    return real if dtype in FLOATS else BOOL if dtype == BOOL else INDEX


def arguments(
    signature: Signature, inputs: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return a body's arguments, with None for those that are left out."""
    arrays = [inputs.get(spec.name) for spec in signature.inputs if not spec.keyword]
    keywords = {spec.name: inputs.get(spec.name) for spec in signature.inputs if spec.keyword}
    return arrays, keywords | {o.name: options.get(o.name) for o in signature.options}


def elementwise(function: Any, shape: list[Any], real: str) -> Any:
    """Return the tensor, or the tuple of them, that a function of a point gives the elements of."""
    is_tuple = False

    def expression(value: Any) -> Any:
        if isinstance(value, int | float):
            return tirx.const(float(value), real)
        if not is_expression(value):
            raise UnsupportedError(
                f"the function returned {kind_of(value)}, but must return one expression, or a "
                "tuple of them."
            )
        return value

    def element(*point: Any) -> Any:
        nonlocal is_tuple
        value = function(point)
        is_tuple = isinstance(value, tuple) and bool(value)
        return [expression(each) for each in (value if is_tuple else [value])]

    found = te.compute(shape, element, "result")
    return (found,) if is_tuple and not isinstance(found, tuple) else found
