"""Which calls a tuned kernel serves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.runtime.backend import Shape
from tvmops.runtime.broadcasting import Pattern
from tvmops.runtime.signature import BROADCAST_AXES, Signature

Settings = tuple[tuple[str, int | str], ...]


@dataclass(frozen=True)
class Extent:
    """A call's size as tuning sees it. With only one axis, all is rows and there are no classes.

    It is `strided` if the class axis is not last.
    """

    rows: int
    classes: int | None
    strided: bool = False


@dataclass(frozen=True)
class Tuning:
    """A kernel's settings, the calls that it is for, and the name of its record in a log."""

    target: str
    rows: tuple[int, int]  # The fewest and the most at which it is used. It is right at any.
    classes: int | None
    strided: bool
    settings: Settings
    record: str = ""

    def fits(self, target: str, extent: Extent) -> bool:
        same = (self.target, self.classes, self.strided) == (target, extent.classes, extent.strided)
        return same and self.rows[0] <= extent.rows <= self.rows[1]


def main_axes(signature: Signature, pattern: Pattern) -> tuple[str, ...]:
    """Return the axes that make up an extent. Of two or more, the last holds the classes."""
    return BROADCAST_AXES[: len(pattern)] if signature.broadcasts else signature.leader.axes


def extent_of(
    signature: Signature, pattern: Pattern, axes: Mapping[str, Shape], inner: int
) -> Extent:
    sizes = [math.prod(axes[axis]) for axis in main_axes(signature, pattern)]
    if len(sizes) < 2:
        return Extent(math.prod(sizes), None)
    return Extent(math.prod(sizes[:-1]), sizes[-1], inner != 1)
