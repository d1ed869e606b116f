"""Plans a kernel's working memory, so that temporaries whose lives do not overlap share it."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.ir.graph import FALSE, Buffer, Node, ceil_div, const, maximum, minimum, select
from tvmops.runtime.dtypes import item_size

ALIGNMENT = 256
_TOO_MANY_BYTES = 2**47  # No allocator gives these, and no sum of such sizes overflows.


@dataclass(frozen=True)
class Life:
    """The first and last steps that use a temporary, and the condition that any of them runs."""

    first: int
    last: int
    used: Node


class Workspace:
    """Notes the temporaries that each step uses, and then gives each its place."""

    def __init__(self) -> None:
        self.lives: dict[Buffer, Life] = {}

    def use(self, buffer: Buffer, step: int, used: Node) -> None:
        """Steps come in order."""
        old = self.lives.get(buffer, Life(step, step, FALSE))
        self.lives[buffer] = Life(old.first, step, old.used | used)

    def layout(self) -> tuple[dict[Buffer, Node], Node]:
        """Return each temporary's offset, and the bytes that all take."""
        offsets: dict[Buffer, Node] = {}
        before: Counter[Node] = Counter()
        for slot in _slots(self.lives):
            sizes = (select(self.lives[buffer].used, size_in_bytes(buffer), 0) for buffer in slot)
            offsets |= dict.fromkeys(slot, _total(before))
            before[functools.reduce(maximum, dict.fromkeys(sizes))] += 1
        return offsets, _total(before)


def _slots(lives: Mapping[Buffer, Life]) -> list[list[Buffer]]:
    """Colour the intervals. Only arrays of one rank share, so a small one holds no large one."""
    slots: list[list[Buffer]] = []
    for buffer, life in lives.items():
        free = [
            s
            for s in slots
            if lives[s[-1]].last < life.first and len(s[-1].shape) == len(buffer.shape)
        ]
        same = [slot for slot in free if slot[-1].shape == buffer.shape]
        if free:
            (same or free)[0].append(buffer)
        else:
            slots.append([buffer])
    return slots


def _total(sizes: Counter[Node]) -> Node:
    terms = [size * count for size, count in sizes.items()] or [const(0)]
    while len(terms) > 1:  # In pairs, since what works a formula out recurses.
        terms = [sum(terms[i : i + 2], const(0)) for i in range(0, len(terms), 2)]
    return terms[0]


def size_in_bytes(buffer: Buffer) -> Node:
    """Return whole aligned blocks, capped: a size that overflowed could pass for a small one."""
    size = const(item_size(buffer.dtype))
    for extent in buffer.shape:
        size = minimum(size, _TOO_MANY_BYTES // maximum(extent, 1) + 1) * minimum(
            extent, _TOO_MANY_BYTES
        )
    return ceil_div(size, ALIGNMENT) * ALIGNMENT
