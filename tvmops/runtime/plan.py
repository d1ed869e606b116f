"""All that follows from a call's shapes, types and options, worked out once and then reused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime.dtypes import INDEX, numpy_type
from tvmops.runtime.library import Kernel, Run
from tvmops.runtime.options import check_options
from tvmops.runtime.place import Shape
from tvmops.runtime.shapes import Sizes, match_shapes, match_types
from tvmops.runtime.signature import INNER, REDUCTIONS, UPSTREAM_STEP, Input, Signature, size_slot
from tvmops.runtime.variant import Variant

FindKernel = Callable[[Variant], Kernel]
Layout = tuple[Shape, np.dtype]


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run one kind of call."""

    run: Run
    options: dict[str, Any]
    sizes: Sizes
    dtypes: tuple[np.dtype | None, ...]  # The type in which the kernel reads each input.
    stand_ins: tuple[tuple[Shape, float, np.dtype] | None, ...]  # What fills an input left out.
    wrt: tuple[int, ...]
    result_shape: Shape
    result_dtype: np.dtype
    reduced: bool


def make_plan(
    signature: Signature,
    find: FindKernel,
    layouts: tuple[Layout | None, ...],
    wrt: tuple[int, ...],
    given: Mapping[str, Any],
) -> Plan:
    """Check a call and find its kernel."""
    options = check_options(signature, given)
    names = [spec.name for spec in signature.inputs]
    present = {name: layout for name, layout in zip(names, layouts, strict=True) if layout}
    types = match_types(signature, {name: dtype for name, (_, dtype) in present.items()})
    shapes = {name: shape for name, (shape, _) in present.items()}
    sizes = match_shapes(signature, shapes, types, options["axis"])
    for position in wrt:
        _check_differentiable(signature, signature.inputs[position], types)
    variant = Variant(
        tuple(types.items()),
        tuple(
            o.name for o in signature.options if o.default is None and options[o.name] is not None
        ),
        tuple(names[position] for position in sorted(wrt)),
    )
    kernel = find(variant)
    served = dict(kernel.variant.types)
    reduced = options["reduction"] != "none"
    return Plan(
        kernel.prepare(signature, _scalars(signature, sizes, options)),
        options,
        sizes,
        tuple(numpy_type(types[name]) if name in types else None for name in names),
        tuple(
            _neutral(spec, sizes, served[spec.name]) if spec.name in served.keys() - types else None
            for spec in signature.inputs
        ),
        wrt,
        () if reduced else sizes.shape(signature.result),
        np.dtype(variant.compute_type),
        reduced,
    )


def _check_differentiable(signature: Signature, spec: Input, types: Mapping[str, str]) -> None:
    if not spec.differentiable:
        allowed = " and ".join(other.name for other in signature.inputs if other.differentiable)
        raise UnsupportedError(
            f"{signature.name}: {spec.name} has no gradient. There are gradients for {allowed}."
        )
    if types[spec.name] == INDEX:
        raise InvalidArgumentError(
            f"{signature.name}: wrt names {spec.name}, which holds integers, but only a "
            "floating-point input has a gradient."
        )


def _neutral(spec: Input, sizes: Sizes, dtype: str) -> tuple[Shape, float, np.dtype]:
    shape = sizes.shape(spec.axes)
    return shape, 1.0 if spec.neutral == "ones" else 1 / max(math.prod(shape), 1), np.dtype(dtype)


def _scalars(signature: Signature, sizes: Sizes, options: Mapping[str, Any]) -> dict[str, float]:
    """Return the kernel's arguments that are not addresses."""
    values: dict[str, float] = {size_slot(a): math.prod(sizes.axes[a]) for a in signature.axes}
    values |= {INNER: sizes.inner, UPSTREAM_STEP: int(options["reduction"] == "none")}
    for option in signature.options:
        value = options[option.name]
        value = REDUCTIONS.index(value) if option.kind == "reduction" else value
        values[option.name] = 0 if value is None else value
    return values
