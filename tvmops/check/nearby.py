"""Proposes sizes near some that an operator refuses, by the relations that operators often need."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping

from tvmops.runtime.backend import Shape

Lengths = dict[str, int]


def nearby(
    sizes: Mapping[str, Shape], numbers: Collection[int], fixed: Collection[str] = ()
) -> list[dict[str, Shape]]:
    """Return other sizes: first those that shrink no axis, and the smaller before the larger.

    `numbers` are those that the operator works with, such as a window's width. An axis that is
    `fixed` or empty stays as it is.
    """
    old = {axis: math.prod(real) for axis, real in sizes.items()}
    free = {axis for axis in old if old[axis] and not axis.isdigit() and axis not in fixed}
    found = {
        tuple((old | change).values())
        for change in _changes(old, free, {2, *numbers, math.prod(numbers)})
        if all(n == old[axis] or (axis in free and n > 0) for axis, n in change.items())
    } - {tuple(old.values())}

    def cost(new: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...]]:
        return any(map(int.__lt__, new, old.values())), math.prod(filter(None, new)), new

    return [
        {axis: sizes[axis] if n == old[axis] else (n,) for axis, n in zip(old, new, strict=True)}
        for new in sorted(found, key=cost)
    ]


def _changes(old: Lengths, free: Collection[str], numbers: Collection[int]) -> Iterator[Lengths]:
    for number in numbers:
        for axes in (free, *([axis] for axis in free)):
            yield {axis: _multiple(old[axis], number) for axis in axes}
            yield {axis: old[axis] + number for axis in axes}
    for a, b in itertools.permutations([axis for axis in old if old[axis]], 2):
        for length in (old[b] - 1, old[b], old[b] + 1, old[a] + old[b], _multiple(old[a], old[b])):
            yield {a: length}
        for number in (*numbers, *filter(None, old.values())):
            whole = _multiple(old[a], number)
            yield {a: whole, b: whole // number}
            yield {a: old[b] * number}


def _multiple(length: int, step: int) -> int:
    return -(-length // step) * step
