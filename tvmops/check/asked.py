"""Reads one of the `shapes` that a caller of `check_operator` asks for."""

from collections.abc import Mapping
from typing import Any

from tvmops.check.gradients.settings import is_integer
from tvmops.check.sizes import CaseLayout
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.backend import Shape
from tvmops.runtime.shapes import match_axes
from tvmops.runtime.signature import Signature


def asked_layout(signature: Signature, asked: Any) -> CaseLayout:
    """Take the first input's shape, or a dict of inputs' shapes and axes' sizes."""
    first, inputs = signature.inputs[0], [spec.name for spec in signature.inputs]
    axes = {axis.lstrip("*"): axis for axis in signature.axes if not axis.isdigit()}
    axes = {} if signature.broadcasts else axes

    def refuse(problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{signature.name}: shapes holds {asked!r}, but {problem}. Each must be a shape for "
            f"{first.name}, or a dict with keys from {', '.join([*inputs, *axes])}."
        )

    shapes: dict[str, Shape] = {}
    sizes: dict[str, Shape] = {}
    for name, value in (asked if isinstance(asked, Mapping) else {first.name: asked}).items():
        is_shape = isinstance(value, list | tuple)
        real = tuple(value) if is_shape else (value,)
        if not all(is_integer(size) and size >= 0 for size in real):
            raise refuse("a size is a whole number, 0 or more")
        if name in inputs and is_shape:
            shapes[name] = tuple(map(int, real))
        elif name in axes and (len(real) == 1 or axes[name].startswith("*")):
            sizes[axes[name]] = tuple(map(int, real))
        else:
            raise refuse(f"{name} cannot be {value!r}")
    if first.name in shapes and (signature.broadcasts or signature.has_axis):
        return CaseLayout(shapes.pop(first.name), shapes if signature.broadcasts else {})
    if signature.broadcasts:
        raise refuse(f"it lacks {first.name}")
    matched = match_axes(signature, shapes).axes
    for axis in (a for spec in signature.inputs if spec.name in shapes for a in spec.axes):
        if sizes.setdefault(axis, matched[axis]) != matched[axis]:
            raise refuse(f"it gives {axis.lstrip('*')} two sizes")
    for axis in (axis for axis in first.axes if axis not in sizes and not axis.isdigit()):
        raise refuse(f"it lacks {axis.lstrip('*')}")
    shape = tuple(size for axis in first.axes for size in sizes.get(axis, matched[axis]))
    return CaseLayout(
        shape, {a.lstrip("*"): real for a, real in sizes.items() if a not in first.axes}
    )
