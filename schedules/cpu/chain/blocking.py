"""Picks a chain's tiles and tasks from the run-time sizes, and never from the number of threads."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.ir.graph import Node, ceil_div, const, maximum, minimum, select, times
from tvmops.schedules.chain import Chain

STRIP = 64  # Outer points in a tile. Masks skip work in such steps.
FEW = 4  # With so few points along either axis, the lanes would be mostly idle.
SEGMENT = 32  # Tiles that are added in the compute type, before their sums move to float64.
_PANEL = 2**20  # Elements in a block's widest operand, if a strip has no more.
_ENOUGH_TASKS = 8
_MOST_TASKS = 16  # Where the inner axis is split to make more.
_PART_POINTS = 512  # The fewest inner points that repay one more part.
_PART_SUMS = 2**23  # Elements that all the parts' sums may have together.
_STREAMED = (
    16  # Memory bounds a few rows. With such short tiles, prefetching hides their arithmetic.
)


@dataclass(frozen=True)
class Blocking:
    """A unit is a point of the batch, and a block of `rows` outer points.

    Along each of those axes, either `apart` units go to different tasks, or `in_turn` ones follow
    each other, since they add into the same memory. Too few tasks are multiplied by `parts`, each
    with a share of the inner axis. Each turn then takes two rounds: one to work, one to merge.
    """

    rows: Node
    columns: Node  # Inner points in a tile.
    apart: tuple[Node, ...]
    in_turn: tuple[Node, ...]
    parts: Node
    work: Node  # For each pair, in vector operations.

    @property
    def tasks(self) -> Node:
        return times(self.apart) * self.parts

    @property
    def rounds(self) -> Node:
        return select(self.parts > 1, 2 * times(self.in_turn), 1)


def blocking(c: Chain, knobs: Mapping[str, int]) -> Blocking:
    batch, outer, inner = c.pairs.batch, c.pairs.outer, c.pairs.inner
    widths = [consumer.width.extent for consumer in c.consumers if consumer.width is not None]
    depths = [table.args[1].extent for table in c.tables.values()]
    widest = const(1)
    for size in dict.fromkeys(widths + depths):
        widest = maximum(widest, size)
    most = minimum(maximum(_PANEL // widest // STRIP, 1) * STRIP, knobs.get("rows", 256))
    rows = minimum(most, maximum(outer.extent, 1))
    usual = select(outer.extent <= FEW, _STREAMED, STRIP if c.index_tests else 192)
    columns = minimum(knobs.get("columns", usual), maximum(inner.extent, 1))

    counts = [*(axis.extent for axis in batch), ceil_div(outer.extent, rows)]
    shared = [c.shared(axis) for axis in (*batch, outer)]
    apart = tuple(select(test, 1, count) for test, count in zip(shared, counts, strict=True))
    in_turn = tuple(select(test, count, 1) for test, count in zip(shared, counts, strict=True))
    units = maximum(times(apart), 1)
    parts = minimum(_MOST_TASKS // units, inner.extent // _PART_POINTS)
    parts = minimum(parts, _PART_SUMS // (units * rows * sum(widths, const(1))))
    whole = c.shared(inner, [consumer for consumer in c.consumers if consumer.kept is not outer])
    parts = select(whole | (units >= _ENOUGH_TASKS), 1, maximum(parts, 1))
    return Blocking(rows, columns, apart, in_turn, parts, sum(widths + depths, const(16)))
