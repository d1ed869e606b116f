"""Reduces arrays that broadcast to the fewest axes, so that few kernels serve all shapes."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime.backend import Shape
from tvmops.runtime.signature import BROADCAST_AXES
from tvmops.runtime.symbolic import surely, unify

# For each axis, the inputs that have it. An image and a value for each of its channels give
# (("x",), ("x", "alpha"), ("x",)).
Pattern = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Broadcast:
    """The result's shape, and the merged axes: who has each, and its size."""

    shape: Shape
    pattern: Pattern
    sizes: Shape

    def sizes_for(self, served: Pattern) -> dict[str, Shape]:
        """Return every axis's size, for a kernel whose pattern may have more axes."""
        sizes = dict(zip(places_in(self.pattern, served) or (), self.sizes, strict=True))
        return {axis: (sizes.get(place, 1),) for place, axis in enumerate(BROADCAST_AXES)}


def broadcast(operator: str, shapes: Mapping[str, Shape]) -> Broadcast:
    rank = max(map(len, shapes.values()))
    shape: list[int] = []
    pattern: list[tuple[str, ...]] = []
    sizes: list[int] = []
    for place in range(-rank, 0):
        present = {name: s[place] for name, s in shapes.items() if len(s) >= -place}
        here = {name: size for name, size in present.items() if not surely(size == 1)}
        first, size = next(iter(here.items()), ("", 1))
        for other in (name for name in here if not unify(here[name], size)):
            raise InvalidArgumentError(
                f"{operator}: {first} has shape {shapes[first]} and {other} has shape "
                f"{shapes[other]}, which do not broadcast: counted from the last axis, sizes must "
                "be equal or 1."
            )
        shape.append(size)
        if pattern and pattern[-1] == tuple(here):
            sizes[-1] *= size
        elif here:
            pattern.append(tuple(here))
            sizes.append(size)
    if len(pattern) > len(BROADCAST_AXES):
        raise UnsupportedError(
            f"{operator}: the arrays broadcast along {len(pattern)} separate runs of axes, but at "
            f"most {len(BROADCAST_AXES)} are possible. Expand one of them first."
        )
    return Broadcast(tuple(shape), tuple(pattern) or (tuple(shapes),), tuple(sizes) or (1,))


def places_in(wanted: Pattern, served: Pattern) -> list[int] | None:
    """Return where each wanted axis is among the served ones, or None if one has no place."""
    remaining = iter(enumerate(served))
    places = [next((place for place, held in remaining if held == axis), -1) for axis in wanted]
    return None if -1 in places else places
