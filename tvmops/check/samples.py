"""Makes valid inputs for an operator at any shape: its own samples, or else random ones."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.frontend.declaration import UserOperator
from tvmops.frontend.workload import Workload
from tvmops.runtime.backend import Shape
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.dtypes import FLOATS, compute_type, numpy_type
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options
from tvmops.runtime.shapes import match_axes, result_shape
from tvmops.runtime.signature import Input, Signature, size_slot
from tvmops.runtime.variant import plain_variant, usual_type

INPUT_SEED = 0
TRUE_SHARE = 0.75  # Of a mask.
OTHER_SIZE = 7  # Of an axis that the first input lacks, unless it is given.


def inputs_for(operator: Operator[...], work: Workload) -> dict[str, Any]:
    """Return a workload's arrays by name. Every process gets the same values."""
    signature, rng = operator._signature, np.random.default_rng(INPUT_SEED)
    options = check_options(signature, work.options)
    inputs = make_inputs(operator, rng, work.shape, work.dtype, work.extra, options, work.others)
    if work.spread:
        first = inputs[signature.leader.name]
        wide = first.astype(compute_type(work.dtype))
        wide *= work.spread / (wide.std() or 1)
        inputs[signature.leader.name] = wide.astype(first.dtype, copy=False)
    return inputs


def make_inputs(
    operator: Operator[...],
    rng: np.random.Generator,
    shape: Shape,
    dtype: str,
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
    others: Mapping[str, Shape] | None = None,
) -> dict[str, Any]:
    """Return C-contiguous inputs by name, of which the first has `shape`. Floats have `dtype`.

    `extra` names the optional inputs to include, and any input's type, as `--with` does.
    `others` gives the axes that the first input lacks, or the shapes of inputs that broadcast.
    """
    signature, others = operator._signature, others or {}
    first, axis = signature.inputs[0], options.get("axis", -1) if signature.has_axis else -1
    specs = [spec for spec in signature.inputs if spec.name in extra or not spec.optional]
    if signature.broadcasts:
        shapes = {spec.name: others.get(spec.name, shape[-1:]) for spec in specs}
        shapes[first.name] = shape
        return {n: _typed(_normal(rng, s), extra.get(n) or dtype) for n, s in shapes.items()}
    if signature.has_axis:
        if not -len(shape) <= axis < len(shape):
            raise InvalidArgumentError(
                f"{signature.name}: axis is {axis}, but the shape is {shape}, so axis must be "
                f"from {-len(shape)} to {len(shape) - 1}."
            )
        shape = (*np.delete(shape, axis).tolist(), shape[axis])
    real = real_axes(signature, shape, others)
    sizes = {name.lstrip("*"): math.prod(found) for name, found in real.items()}
    samples = _own_samples(operator, rng, sizes, dtype)
    inputs = {}
    array: Any
    for spec in specs:
        wanted = extra.get(spec.name) or usual_type(spec, dtype)
        axes = spec.axes_for(wanted)
        flat = tuple(sizes[name.lstrip("*")] for name in axes)
        if spec.kind == "labels" and wanted in FLOATS:
            array = rng.random(flat, np.float32) + np.float32(0.01)
            array /= array.sum(1, keepdims=True)
        elif spec.name in samples:
            array = np.asarray(samples[spec.name])
        elif wanted in FLOATS and spec.kind in ("float", "mask"):
            array = _normal(rng, flat)
        elif spec.kind in ("bool", "mask"):
            array = rng.random(flat) < TRUE_SHARE
        else:
            count = _index_count(operator, spec, sizes, extra, options)
            array = rng.integers(min(max(count, 1), np.iinfo(wanted).max), size=flat)
        if array.size != math.prod(flat):
            raise InvalidArgumentError(
                f"{signature.name}: its samples give {spec.name} the shape {array.shape}, but the "
                f"sizes {sizes} need {flat}."
            )
        array = array.reshape([size for name in axes for size in real[name]])
        if signature.has_axis and len(axes) == 2:
            array = np.moveaxis(array, -1, axis)
        inputs[spec.name] = _typed(array, wanted)
    return inputs


def real_axes(signature: Signature, shape: Shape, others: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the real axes behind each named one, given the first input's shape and `others`."""
    first = signature.inputs[0]
    real = match_axes(signature, {first.name: shape}).axes
    for name in (name for name in signature.axes if name not in first.axes and not name.isdigit()):
        real[name] = others.get(name.lstrip("*"), (OTHER_SIZE,))
    return real


def inputs_by_row(signature: Signature, shape: Shape, others: Mapping[str, Shape]) -> set[str]:
    """Name the inputs that start with the first one's rows, so that a few rows can stand for all.

    There are none if the count of rows is fixed, or if an input has them anywhere but first.
    """
    first = signature.inputs[0]
    if len(shape) < max(len(first.axes), 2):
        return set()
    if signature.broadcasts:
        return {first.name} if all(len(other) < len(shape) for other in others.values()) else set()
    rows = first.axes[0]
    if rows.isdigit() or any(rows in spec.axes[1:] for spec in signature.inputs):
        return set()
    return {spec.name for spec in signature.inputs if rows in spec.axes}


def _normal(rng: np.random.Generator, shape: Shape) -> Any:
    return rng.standard_normal(shape, np.float32)


def _typed(array: Any, dtype: str) -> np.ndarray:
    return np.asarray(array, numpy_type(dtype), order="C")


def _own_samples(
    operator: Operator[...], rng: np.random.Generator, sizes: dict[str, int], dtype: str
) -> Mapping[str, Any]:
    """Return the declaration's samples, by name. It may give them in order, or only some."""
    parts = getattr(operator, "_parts", {})  # A bundle holds none.
    if "samples" not in parts:
        return {}
    named = {name: size for name, size in sizes.items() if not name.isdigit()}
    try:
        samples = parts["samples"](rng, named, numpy_type(dtype))
    except Exception as error:
        raise InvalidArgumentError(
            f"{operator.__name__}: for the sizes {named}, its samples raised "
            f"{type(error).__name__}: {str(error).rstrip('.')}."
        ) from error
    if not isinstance(samples, Mapping):
        arrays = samples if isinstance(samples, tuple | list) else (samples,)
        samples = dict(zip(operator._names, arrays, strict=False))
    return {name: array for name, array in samples.items() if array is not None}


def _index_count(
    operator: Operator[...],
    spec: Input,
    sizes: Mapping[str, int],
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
) -> int:
    """Return how many values an integer input may take: those of the axis that it indexes."""
    if isinstance(operator, BundledOperator):
        held = operator._variants.values()
        chosen = repr(plain_variant(operator._signature, "float32", extra, options).choices)
        specs = [variant.spec for variant in held if repr(variant.choices) == chosen]
    elif isinstance(operator, UserOperator):
        variant = plain_variant(operator._signature, "float32", extra, options)
        specs = [operator._program(variant).spec]
    else:
        return sizes[spec.axes[-1]]
    bounds = [bound for each in specs for bound in each.bounds if bound.source == spec.name]
    if not bounds:  # An integer that indexes nothing may be a mask, a length or a class.
        return 3
    signature = operator._signature
    named = {axis: (sizes[axis.lstrip("*")],) for axis in signature.axes}
    scalars = {size_slot(axis): size for axis, (size,) in named.items()}
    given = check_options(signature, options)
    scalars |= {option.name: option.passed(given[option.name]) for option in signature.options}
    return min(result_shape([b.axis for b in bounds if b.axis], named, scalars), default=3)
