"""Reads a `--shape` for one operator."""

import re

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.backend import Shape
from tvmops.runtime.shapes import match_axes
from tvmops.runtime.signature import Signature

_SIZES = re.compile(r"[0-9]{1,18}(x[0-9]{1,18})*")


def read_shape(signature: Signature, text: str, axis: int = -1) -> tuple[Shape, dict[str, Shape]]:
    """Return the first input's shape and the other sizes, as a `Workload` holds them.

    The text is `512x4096`, or sizes by axis name: `rows=8x64,cols=4096`. Inputs that broadcast
    have no named axes, and go by their own names: `x=8x64x56x56,alpha=64x1x1`.
    `axis` is where the classes are, if the operator lets its caller say.
    """
    first = signature.inputs[0]
    if _SIZES.fullmatch(text):
        shape, others = _sizes(text), {}
    else:
        others = _by_name(signature, text)
        names = [first.name] if signature.broadcasts else [a.lstrip("*") for a in first.axes]
        shape = tuple(n for name in names for n in others.get(name) or _sizes(name))
        others = {name: sizes for name, sizes in others.items() if name not in names}
        if signature.has_axis:
            place = axis % len(shape)
            shape = (*shape[:place], shape[-1], *shape[place:-1])
    if signature.has_axis and not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(f"{signature.name}: axis is {axis}, but --shape is {text}.")
    if not signature.broadcasts:
        match_axes(signature, {first.name: shape})
    return shape, others


def _sizes(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def _by_name(signature: Signature, text: str) -> dict[str, Shape]:
    if signature.broadcasts:
        axes = [f"*{spec.name}" for spec in signature.inputs]
        needed = axes[:1]
    else:
        axes = [axis for axis in signature.axes if not axis.isdigit()]
        needed = [axis for axis in axes if axis in signature.inputs[0].axes]
    known = {axis.lstrip("*"): axis for axis in axes}
    pairs = [part.strip().partition("=")[::2] for part in text.split(",")]
    given = {
        name: _sizes(value)
        for name, value in pairs
        if name in known and _SIZES.fullmatch(value) and ("*" in known[name] or "x" not in value)
    }
    if len(given) == len(pairs) and {known[name] for name in given} >= set(needed):
        return given
    raise InvalidArgumentError(
        f"{signature.name}: --shape is {text!r}, but must look like 512x50257 or "
        f"{','.join(f'{name}=N' for name in known)}."
    )
