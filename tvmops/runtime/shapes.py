"""Matches the shapes and types of a call's arrays with an operator's named axes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.dtypes import FLOATS, INDEX, compute_type
from tvmops.runtime.place import Shape
from tvmops.runtime.signature import Input, Signature


@dataclass(frozen=True)
class Sizes:
    """The real axes behind each named one, and the product of those after the class axis."""

    axes: dict[str, Shape]
    inner: int = 1

    def shape(self, axes: tuple[str, ...]) -> Shape:
        return tuple(size for axis in axes for size in self.axes[axis])


def match_types(signature: Signature, dtypes: Mapping[str, np.dtype]) -> dict[str, str]:
    """Return the type in which the kernel reads each input."""
    types: dict[str, str] = {}
    for spec in signature.inputs:
        if spec.name not in dtypes:
            continue
        dtype = dtypes[spec.name]
        if dtype.kind in "iu" and spec.kind != "float":
            types[spec.name] = INDEX
        elif dtype.name in FLOATS and spec.kind != "int":
            table = spec.neutral is not None
            types[spec.name] = compute_type(next(iter(types.values()))) if table else dtype.name
        else:
            floats = "float32, float64, float16 or bfloat16"
            expected = {"float": floats, "int": "integers", "labels": f"integers, or {floats}"}
            found = "text" if dtype.kind in "US" else dtype.name
            raise InvalidArgumentError(
                f"{signature.name}: {spec.name} is {found}, but must be {expected[spec.kind]}."
            )
    return types


def match_shapes(
    signature: Signature, shapes: Mapping[str, Shape], types: Mapping[str, str], axis: int
) -> Sizes:
    """Return the size of every named axis. The first input has the class axis at `axis`."""
    first, *others = (spec for spec in signature.inputs if spec.name in shapes)
    shape = shapes[first.name]
    if not shape:
        raise InvalidArgumentError(
            f"{signature.name}: {first.name} is a single number, but needs an axis of classes."
        )
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(
            f"{signature.name}: axis is {axis}, but {first.name} has shape {shape}, so axis must "
            f"be from {-len(shape)} to {len(shape) - 1}."
        )
    axis %= len(shape)
    before, after = shape[:axis], shape[axis + 1 :]
    rows, classes = first.axes
    sizes = Sizes({rows: before + after, classes: (shape[axis],)}, math.prod(after))
    for spec in others:
        found = shapes[spec.name]
        if spec.kind == "labels":
            _check_labels(signature.name, spec, found, types[spec.name], shape, axis)
        elif found != sizes.shape(spec.axes):
            raise InvalidArgumentError(
                f"{signature.name}: {spec.name} has shape {found}, but {first.name} has "
                f"{shape[axis]} classes, so it needs shape {sizes.shape(spec.axes)}."
            )
    return sizes


def _check_labels(
    operator: str, spec: Input, found: Shape, dtype: str, shape: Shape, axis: int
) -> None:
    hard = (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :]))
    if dtype == INDEX and found not in hard:
        advice = " For soft labels, pass floats." if found == shape else ""
        raise InvalidArgumentError(
            f"{operator}: {spec.name} holds integers, so it is read as class indices and needs "
            f"shape {hard[0]} or {hard[1]}, but has shape {found}.{advice}"
        )
    if dtype != INDEX and found != shape:
        raise InvalidArgumentError(
            f"{operator}: {spec.name} is {dtype}, so it is read as soft labels and needs shape "
            f"{shape}, but has shape {found}. For class indices, pass integers."
        )
