"""All that follows from a call's shapes, types and options, worked out once and then reused."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime.backend import Layout, Layouts, Shape
from tvmops.runtime.broadcasting import Broadcast, broadcast
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, numpy_type
from tvmops.runtime.extents import check_extents, check_requirements
from tvmops.runtime.formulas import evaluate
from tvmops.runtime.library import Kernel, Run
from tvmops.runtime.options import check_options, selected
from tvmops.runtime.parameters import (
    LAYOUT,
    PER_CALL,
    given_slot,
    result_slot,
    step_slot,
    upstream_slot,
)
from tvmops.runtime.shapes import Sizes, match_axes, match_classes, match_types, result_shape
from tvmops.runtime.signature import (
    INNER,
    TOTAL,
    Input,
    Signature,
    gradient_slot,
    size_slot,
)
from tvmops.runtime.strides import Strides
from tvmops.runtime.tuning import Extent, extent_of
from tvmops.runtime.variant import Variant

STRIDES_KEPT = 16  # Sets of strides for each plan. A miss compiles nothing.
# Residuals are kept for the backward pass while they have at most this many times the elements of
# the inputs and results. That holds a layer's activations, but not a table of scores.
MOST_RESIDUALS = 8


@dataclass(frozen=True, slots=True)
class InputPlan:
    """How a kernel reads an input. One that is left out has no type, but may have a stand-in."""

    name: str
    gradient_slot: str
    dtype: np.dtype | None
    stand_in: tuple[Shape, float, np.dtype] | None
    strides: Strides | None  # If the kernel has parameters for them.


@dataclass(frozen=True, slots=True)
class ResultPlan:
    """A result's layout, and the parameters that take it and its upstream."""

    shape: Shape
    dtype: np.dtype
    slot: str
    upstream_dtype: np.dtype
    upstream_slots: tuple[str, str, str]  # Its address, its step, and whether it is given.


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run one kind of call. `run` is for dense inputs. `strided` gives one for others."""

    run: Run
    strided: Callable[[tuple[tuple[str, int], ...]], Run]
    blank: dict[str, int]  # Zero for each argument that a run takes.
    variant: Variant  # The kernel's own.
    options: dict[str, Any]
    shapes: dict[str, Shape]
    sizes: Sizes
    inputs: tuple[InputPlan, ...]
    results: tuple[ResultPlan, ...]
    is_tuple: bool
    wrt: tuple[int, ...]
    unsigned: tuple[str, ...]
    residuals: tuple[Layout, ...]
    keeps_residuals: bool
    kernel: Kernel
    scalars: dict[str, float]  # Its arguments for dense inputs, but for the `blank` ones.


@dataclass(frozen=True)
class Request:
    """A checked call, and the kernel that it asks for."""

    variant: Variant
    extent: Extent
    options: dict[str, Any]
    shapes: dict[str, Shape]
    sizes: Sizes
    spread: Broadcast | None
    wrt: tuple[int, ...]
    unsigned: tuple[str, ...]  # A user's uint64 inputs, whose values may not fit the body's int64.


def request(
    signature: Signature,
    layouts: Layouts,
    wrt: tuple[int, ...],
    given: Mapping[str, Any],
) -> Request:
    """Check a call."""
    options = check_options(signature, given)
    names = [spec.name for spec in signature.inputs]
    present = {name: layout for name, layout in zip(names, layouts, strict=True) if layout}
    types = match_types(signature, {name: dtype for name, (_, dtype) in present.items()})
    shapes = {name: shape for name, (shape, _) in present.items()}
    spread = broadcast(signature.name, shapes) if signature.broadcasts else None
    if signature.has_axis:
        sizes = match_classes(signature, shapes, types, options["axis"])
    elif spread:
        sizes = Sizes(spread.sizes_for(spread.pattern))
    else:
        sizes = match_axes(signature, shapes, [name for name in types if types[name] == INDEX])
    for position in wrt:
        check_differentiable(signature, signature.inputs[position], types)

    pattern = spread.pattern if spread else ()
    numbers, choices = selected(signature, options)
    variant = Variant(
        tuple(types.items()),
        numbers,
        tuple(names[position] for position in sorted(wrt)),
        choices,
        pattern,
    )
    extent = extent_of(signature, pattern, sizes.axes, sizes.inner)
    integers = (spec.name for spec in signature.inputs if spec.kind in ("int", "any"))
    unsigned = tuple(n for n in integers if n in present and present[n][1].name == "uint64")
    return Request(variant, extent, options, shapes, sizes, spread, wrt, unsigned)


def make_plan(signature: Signature, asked: Request, kernel: Kernel) -> Plan:
    variant, spec, spread = kernel.variant, kernel.variant.spec, asked.spread
    sizes = Sizes(spread.sizes_for(variant.pattern)) if spread else asked.sizes
    scalars = scalars_of(signature, sizes, asked.options)
    check_requirements(signature.name, spec, scalars)
    check_extents(signature.name, spec, scalars)
    inputs = tuple(_input_plan(signature, each, asked, variant) for each in signature.inputs)
    for strides in (each.strides for each in inputs if each.strides):
        scalars |= strides.when_dense()
    results = tuple(
        ResultPlan(
            *layout,
            TOTAL if _is_reduced(signature, asked.options) else result_slot(number),
            numpy_type(variant.upstream_type(spec.results[number])),
            (upstream_slot(number), step_slot(number), given_slot(number)),
        )
        for number, layout in enumerate(result_layouts(signature, asked, spec))
    )
    residuals = tuple(
        (tuple(evaluate(size, scalars) for size in each.axes), numpy_type(each.dtype))
        for each in spec.residuals
    )
    ordinary = sum(map(math.prod, (*asked.shapes.values(), *(each.shape for each in results))))

    @functools.lru_cache(STRIDES_KEPT)
    def strided(layout: tuple[tuple[str, int], ...]) -> Run:
        return kernel.prepare(signature.name, scalars | dict(layout))

    return Plan(
        kernel.prepare(signature.name, scalars),
        strided,
        {parameter.name: 0 for parameter in variant.parameters if parameter.role in PER_CALL},
        variant,
        asked.options,
        asked.shapes,
        sizes,
        inputs,
        results,
        spec.is_tuple,
        asked.wrt,
        asked.unsigned,
        residuals,
        0 < sum(math.prod(shape) for shape, _ in residuals) <= MOST_RESIDUALS * ordinary,
        kernel,
        scalars,
    )


def _input_plan(signature: Signature, spec: Input, asked: Request, served: Variant) -> InputPlan:
    dtype, is_given = dict(served.types).get(spec.name), spec.name in asked.shapes
    strides = None
    if any(p.role in LAYOUT and p.of == spec.name for p in served.parameters):
        axis = asked.options["axis"] if signature.has_axis else None
        strides = Strides.of(spec, asked.sizes, dtype or served.dtype, axis)
    return InputPlan(
        spec.name,
        gradient_slot(spec.name),
        numpy_type(dtype) if dtype and is_given else None,
        _neutral(spec, asked.sizes, dtype) if dtype and not is_given else None,
        strides,
    )


def result_layouts(signature: Signature, asked: Request, spec: CallSpec) -> list[Layout]:
    """Return each result's shape and type. Sizes may be symbolic."""

    def shape_of(axes: tuple[Any, ...]) -> Shape:
        if asked.spread:
            return asked.spread.shape
        if signature.result == signature.leader.axes:  # The class axis stays where it is.
            return asked.shapes[signature.leader.name]
        if _is_reduced(signature, asked.options):
            return ()
        scalars = scalars_of(signature, asked.sizes, asked.options)
        return result_shape(axes, asked.sizes.axes, scalars)

    return [(shape_of(result.axes), numpy_type(result.dtype)) for result in spec.results]


def _is_reduced(signature: Signature, options: Mapping[str, Any]) -> bool:
    return signature.is_loss and options["reduction"] != "none"


def check_differentiable(signature: Signature, spec: Input, types: Mapping[str, str]) -> None:
    if spec.neutral:
        allowed = " and ".join(other.name for other in signature.inputs if other.differentiable)
        raise UnsupportedError(
            f"{signature.name}: {spec.name} has no gradient. There are gradients for {allowed}."
        )
    if spec.name not in types:
        raise InvalidArgumentError(
            f"{signature.name}: wrt names {spec.name}, which is None, but only an input that is "
            "given has a gradient."
        )
    if types[spec.name] not in FLOATS:
        held = "bools" if types[spec.name] == BOOL else "integers"
        raise InvalidArgumentError(
            f"{signature.name}: wrt names {spec.name}, which holds {held}, but only a "
            "floating-point input has a gradient. Unless it is given, wrt is the first input."
        )


def _neutral(spec: Input, sizes: Sizes, dtype: str) -> tuple[Shape, float, np.dtype]:
    shape = sizes.shape(spec.axes)
    return shape, 1.0 if spec.neutral == "ones" else 1 / max(math.prod(shape), 1), np.dtype(dtype)


def scalars_of(signature: Signature, sizes: Sizes, options: Mapping[str, Any]) -> dict[str, float]:
    """Return the kernel's arguments that all such calls share."""
    values: dict[str, float] = {size_slot(a): math.prod(sizes.axes[a]) for a in signature.axes}
    values[INNER] = sizes.inner
    for option in (option for option in signature.options if not option.is_choice):
        values[option.name] = option.passed(options[option.name])
    return values
