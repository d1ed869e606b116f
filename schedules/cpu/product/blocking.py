"""Picks a product's method, the sizes of its blocks, and its tasks, from the run-time sizes.

The order in which a result takes its terms depends on the sizes alone. The number of threads only
changes which results a task has.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Node,
    Operand,
    ceil_div,
    const,
    maximum,
    minimum,
    select,
    times,
)
from tvmops.schedules.contraction import Contraction, contiguous
from tvmops.schedules.cpu.emitter import THREADS
from tvmops.schedules.cpu.product.boxes import Tiling, rounded_up, tiling
from tvmops.schedules.cpu.product.microkernel import Microkernel

FEW = 2  # With so few rows or columns, packing the other operand costs more than the product.
PLAIN_TERMS = 256  # Terms that a lane adds one after another, where the microkernel does not.
PLAIN_BLOCKS = 32  # Blocks that are added in the compute type, before their sum moves to float64.
DIRECT_RESULTS = 4096  # Those of a block without tiles, which stay in the first-level cache.
PART_BLOCKS = 4  # The fewest blocks in one part of a sum that tasks share.
PART_RESULTS = 2**19  # The most results that all such parts may have together.
TASK_TERMS = 2**18  # Terms that repay one more task.
_DOTS_SIDE = 64  # The most rows, and columns, in a task of dot products.
_POWERS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Blocking:
    """A task has a point of the batch, a box of rows, a range of boxes of columns, and a part.

    A part is a range of the boxes of the sum. Its total moves to float64 after `period` of them.
    """

    methods: Mapping[str, Node]
    batch: Tiling
    rows: Tiling
    columns: Tiling
    summed: Tiling
    ranges: Node
    parts: Node
    period: Node
    results: Node

    @property
    def pieces(self) -> Node:
        """The tasks of each part."""
        return select(self.results > 0, self.batch.count * self.rows.count * self.ranges, 0)


def blocking(c: Contraction, microkernel: Microkernel, knobs: Mapping[str, int]) -> Blocking:
    batches, rows, columns = (_points(axes) for axes in (c.batch, c.rows, c.columns))
    methods, lanes = _methods(c, rows, columns), microkernel.lanes
    tile = microkernel.vectors * lanes

    def by_method(tiles: Operand, dots: Operand, axpy: Operand) -> Node:
        return select(methods["tiles"], tiles, select(methods["dots"], dots, axpy))

    used_lanes = minimum(maximum(c.summed[-1].extent, 1), lanes)
    depth = by_method(microkernel.depth, PLAIN_TERMS * used_lanes, PLAIN_TERMS)
    summed = tiling(c.summed, depth, lanes)
    parts = _parts(summed.count, batches * rows * rounded_up(columns, lanes))

    terms = minimum(rows * columns, 2**36) * minimum(_points(c.summed), 2**24)  # Short of overflow.
    worthwhile = maximum(terms // (parts * TASK_TERMS), 1)
    wanted = minimum(_pieces_wanted(batches * parts, even=not c.limits), worthwhile)
    down = _pieces_down(wanted, rows, columns, tile)
    tallest = by_method(knobs.get("rows", 512), _DOTS_SIDE, FEW)
    row_boxes = rounded_up(ceil_div(rows, tallest), down)
    row_tiling = tiling(c.rows, ceil_div(rows, row_boxes), microkernel.rows)
    height = row_tiling.capacity
    widest = by_method(knobs.get("columns", 16 * lanes), _DOTS_SIDE, DIRECT_RESULTS // height + 1)
    longest = maximum(by_method(knobs.get("results", 2**20), 0, 0) // height, widest)
    ranges = rounded_up(ceil_div(columns, longest), wanted // down)
    column_boxes = ranges * ceil_div(ceil_div(columns, ranges), widest)
    column_tiling = tiling(c.columns, ceil_div(columns, column_boxes), by_method(tile, 1, lanes))
    return Blocking(
        methods,
        tiling(c.batch, const(1)),
        row_tiling,
        column_tiling,
        summed,
        ranges=minimum(ranges, column_tiling.count),
        parts=parts,
        period=by_method(PLAIN_BLOCKS, PLAIN_BLOCKS, 1),
        results=times(axis.extent for axis in (*c.batch, *c.rows, *c.columns)),
    )


def _points(axes: tuple[Node, ...]) -> Node:
    return maximum(times(axis.extent for axis in axes), 1)


def _methods(c: Contraction, rows: Node, columns: Node) -> dict[str, Node]:
    """Without tiles, the vectors must run the way that the large operand lies."""
    if not c.left or not c.right:
        dots = TRUE if contiguous(c.term) is c.summed[-1] else FALSE
        return {"tiles": FALSE, "dots": dots, "axpy": ~dots}
    dots = rows <= FEW if c.right.along is c.summed[-1] else FALSE
    dots |= columns <= FEW if c.left.along is c.summed[-1] else FALSE
    axpy = (rows <= FEW) & ~dots if c.right.along is c.columns[-1] else FALSE
    return {"tiles": ~dots & ~axpy, "dots": dots, "axpy": axpy}


def _parts(blocks: Node, results: Node) -> Node:
    """Return into how many parts a sum is split. A power of 2 suits most counts of threads."""
    most, parts = minimum(blocks // PART_BLOCKS, PART_RESULTS // results), const(1)
    for power in _POWERS:
        parts = select(most >= power, power, parts)
    return parts


def _pieces_wanted(products: Node, even: bool) -> Node:
    """Return how many tasks each of so many products needs, for the threads to end together."""
    if not even:
        return select(products >= 8 * THREADS, 1, THREADS)
    enough = (products >= 8 * THREADS) | (products % THREADS).equals(0)
    return select(enough, 1, select((THREADS % products).equals(0), THREADS // products, THREADS))


def _pieces_down(pieces: Node, rows: Node, columns: Node, tile: int) -> Node:
    """Each task packs all its rows and columns, so square ones pack the least."""
    down = const(1)
    for power in _POWERS:
        squarer = power * power * columns <= 2 * pieces * rows
        down = select((pieces % power).equals(0) & squarer, power, down)
    return select((rows > columns) & (columns < pieces // down * tile), pieces, down)
