"""Matches the shapes and types of a call's arrays with an operator's named axes."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.backend import Shape
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, INTEGERS, compute_type
from tvmops.runtime.formulas import Formula, evaluate
from tvmops.runtime.signature import Input, Signature
from tvmops.runtime.symbolic import differ, operations_for, surely


@dataclass(frozen=True)
class Sizes:
    """The real axes behind each named one, and the product of those after the class axis."""

    axes: dict[str, Shape]
    inner: int = 1

    def shape(self, axes: tuple[str, ...]) -> Shape:
        return tuple(size for axis in axes for size in self.axes[axis])


def result_shape(
    result: Sequence[Formula], axes: Mapping[str, Shape], scalars: Mapping[str, float]
) -> Shape:
    """Return the shape of a result whose axes are named ones, or formulas of the `scalars`."""
    shape: Shape = ()
    for axis in result:
        named = isinstance(axis, str) and axis in axes
        shape += axes[axis] if named else (evaluate(axis, scalars, operations_for(scalars)),)
    return shape


def match_types(signature: Signature, dtypes: Mapping[str, np.dtype]) -> dict[str, str]:
    """Return the type in which the kernel reads each input, with the leader's first."""
    specs = [spec for spec in (signature.leader, *signature.inputs) if spec.name in dtypes]
    types = {spec.name: _type_of(signature.name, spec, dtypes[spec.name]) for spec in specs}
    leader = next((name for name in types if types[name] in FLOATS), signature.leader.name)
    tables = {spec.name: compute_type(types[leader]) for spec in specs if spec.neutral}
    return {leader: types[leader]} | types | tables


def _type_of(operator: str, spec: Input, dtype: np.dtype) -> str:
    name, kind = dtype.name, spec.kind
    if dtype.kind in "iu" and kind in ("int", "labels", "any"):
        return name if name in INTEGERS and kind != "labels" else INDEX
    if (name in FLOATS and kind not in ("int", "bool")) or (
        name == BOOL and kind in (BOOL, "any", "mask")
    ):
        return name
    floats = "float32, float64, float16 or bfloat16"
    expected = {
        "float": floats,
        "int": "integers",
        "bool": "bool",
        "labels": f"integers, or {floats}",
        "mask": f"bool, {floats}",
        "any": f"bool, integers, {floats}",
    }
    found = "text" if dtype.kind in "US" else name
    advice = " Convert a mask with .astype." if found == BOOL else ""
    raise InvalidArgumentError(
        f"{operator}: {spec.name} is {found}, but must be {expected[kind]}.{advice}"
    )


def match_axes(
    signature: Signature, shapes: Mapping[str, Shape], hard: Container[str] = ()
) -> Sizes:
    """Return the size of every named axis, from the first input that has it.

    Labels that are `hard` lack their last axis.
    """
    sizes: dict[str, Shape] = {axis: (int(axis),) for axis in signature.axes if axis.isdigit()}
    setters: dict[str, str] = {}
    for spec in (spec for spec in signature.inputs if spec.name in shapes):
        shape = shapes[spec.name]
        spec = replace(spec, axes=spec.axes_for(INDEX)) if spec.name in hard else spec
        for axis, found in zip(spec.axes, _split(signature.name, spec, shape), strict=True):
            setter, known = setters.setdefault(axis, spec.name), sizes.setdefault(axis, found)
            if differ(found, known):
                expected = f"{setter} has {axis.lstrip('*')} = {_words(known)}"
                if axis.isdigit():
                    expected = f'its axes must be "{" ".join(spec.axes)}"'
                raise InvalidArgumentError(
                    f"{signature.name}: {spec.name} has shape {shape}"
                    + ("" if axis.isdigit() else f", so {axis.lstrip('*')} = {_words(found)}")
                    + f", but {expected}."
                )
    return Sizes(dict.fromkeys(signature.axes, (0,)) | sizes)


def _words(sizes: Shape) -> str:
    return str(sizes[0] if len(sizes) == 1 else sizes)


def _split(operator: str, spec: Input, shape: Shape) -> list[Shape]:
    """Return the real axes behind each of an input's named ones."""
    if spec.loose and len(shape) == 2 and any(surely(size == 1) for size in shape):
        return [(math.prod(shape),)]
    if spec.kind == "mask" and len(shape) < len(spec.axes):
        return [()] * (len(spec.axes) - len(shape)) + [(size,) for size in shape]
    star = next((place for place, axis in enumerate(spec.axes) if axis.startswith("*")), None)
    needed = len(spec.axes) - (star is not None)
    if len(shape) < needed or (star is None and len(shape) > needed):
        count = f"{'' if star is None else 'at least '}{needed} ax{'i' if needed == 1 else 'e'}s"
        expected = f'needs {count}: "{" ".join(spec.axes)}"' if needed else "must be one number"
        raise InvalidArgumentError(f"{operator}: {spec.name} has shape {shape}, but {expected}.")
    parts: list[Shape] = [(size,) for size in shape]
    if star is not None:
        end = star + len(shape) - needed
        parts[star:end] = [shape[star:end]]
    return parts


def match_classes(
    signature: Signature, shapes: Mapping[str, Shape], types: Mapping[str, str], axis: int
) -> Sizes:
    """Return the rows and classes of a first input that has its class axis at `axis`."""
    first, *others = (spec for spec in signature.inputs if spec.name in shapes)
    shape = shapes[first.name]
    axis = class_axis(signature, shape, axis)
    before, after = shape[:axis], shape[axis + 1 :]
    rows, classes = first.axes
    sizes = Sizes({rows: before + after, classes: (shape[axis],)}, math.prod(after))
    for spec in others:
        found = shapes[spec.name]
        if spec.kind == "labels":
            check_labels(signature.name, spec, found, types[spec.name], shape, axis)
        elif differ(found, sizes.shape(spec.axes)):
            raise InvalidArgumentError(
                f"{signature.name}: {spec.name} has shape {found}, but {first.name} has "
                f"{shape[axis]} classes, so it needs shape {sizes.shape(spec.axes)}."
            )
    return sizes


def class_axis(signature: Signature, shape: Shape, axis: int) -> int:
    """Return it counted from the start of the first input's shape."""
    first = signature.inputs[0].name
    if not shape:
        raise InvalidArgumentError(
            f"{signature.name}: {first} is a single number, but needs an axis of classes."
        )
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(
            f"{signature.name}: axis is {axis}, but {first} has shape {shape}, so axis must "
            f"be from {-len(shape)} to {len(shape) - 1}."
        )
    return axis % len(shape)


def check_labels(
    operator: str, spec: Input, found: Shape, dtype: str, shape: Shape, axis: int
) -> None:
    hard = (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :]))
    if dtype == INDEX and all(differ(found, allowed) for allowed in hard):
        advice = "" if differ(found, shape) else " For soft labels, pass floats."
        raise InvalidArgumentError(
            f"{operator}: {spec.name} holds integers, so it is read as class indices and needs "
            f"shape {hard[0]} or {hard[1]}, but has shape {found}.{advice}"
        )
    if dtype != INDEX and differ(found, shape):
        raise InvalidArgumentError(
            f"{operator}: {spec.name} is {dtype}, so it is read as soft labels and needs shape "
            f"{shape}, but has shape {found}. For class indices, pass integers."
        )
