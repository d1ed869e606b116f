"""Cuts a group of axes into boxes, each of which a matrix sees as one flat run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    Operand,
    apply,
    ceil_div,
    const,
    loads,
    maximum,
    minimum,
    select,
    substitute,
    times,
)
from tvmops.ir.indexing import unravelled
from tvmops.runtime.dtypes import item_size
from tvmops.schedules.cpu.emitter import CACHE_LINE, THREAD, THREADS, CpuEmitter, planned
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.scratch import shares
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.memory import address_of

TERMS = 2 * SIDE  # In one instruction of a matrix unit.
_ONE = const(1)
_WINDOW_AHEAD = 1024  # Elements.


def rounded_up(count: Node, multiple: Operand) -> Node:
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True)
class Point:
    """A point of a group in a box. One that is not `real` repeats the one before it."""

    place: Node
    indices: Mapping[Node, Node]
    real: Node


@dataclass(frozen=True)
class Box:
    """A range of each axis. A point's place is its number in row-major order."""

    axes: tuple[Node, ...]
    starts: tuple[Node, ...]
    lengths: tuple[Node, ...]

    @staticmethod
    def of(*axes: Node) -> "Box":
        return Box(axes, (const(0),) * len(axes), tuple(axis.extent for axis in axes))

    @property
    def size(self) -> Node:
        return times(self.lengths)

    @contextmanager
    def points(self, emit: CpuEmitter) -> Iterator[Node]:
        """Repeat the body at each point, and yield its place."""
        with self._visited(emit, range(len(self.axes)), 1) as place:
            yield place

    @contextmanager
    def vectors(self, emit: CpuEmitter, lanes: int, outermost: bool = False) -> Iterator[Node]:
        """The same with vectors along the last axis, whose loop may be the `outermost`."""
        *others, last = range(len(self.axes))
        with self._visited(emit, [last, *others] if outermost else [*others, last], lanes) as place:
            yield place

    def peeled(self, emit: CpuEmitter, lanes: int, body: Callable[[Node], None]) -> None:
        """Emit `body` for the whole vectors, which need no mask, and again for a row's last."""
        start, length = self.starts[-1], self.lengths[-1]
        whole = length // lanes * lanes

        def vector(done: Node, count: Node) -> None:
            emit.enter(Span(self.axes[-1], start + done, lanes, count=count))
            body(place * length + done)

        with self._outer.points(emit) as place:
            with emit.loop(length // lanes) as turn:
                vector(turn * lanes, const(lanes))
            with emit.when(whole < length):
                vector(whole, length - whole)

    @property
    def _outer(self) -> "Box":
        return Box(self.axes[:-1], self.starts[:-1], self.lengths[:-1])

    @contextmanager
    def groups(self, emit: CpuEmitter, size: Operand, most: int) -> Iterator[list[Point]]:
        """Repeat the body for each `size` neighbours along the last axis, padded to `most`."""
        if not self.axes:
            yield [Point(const(0), {}, const(n).equals(0)) for n in range(most)]
            return
        length = self.lengths[-1]
        with self._outer.points(emit) as place, emit.loop(ceil_div(length, size)) as turn:
            last = minimum(length - turn * size, size) - 1
            done = [turn * size + (minimum(last, n) if n else 0) for n in range(most)]
            yield [
                Point(place * length + at, {self.axes[-1]: self.starts[-1] + at}, last >= n)
                for n, at in enumerate(done)
            ]

    @contextmanager
    def _visited(self, emit: CpuEmitter, order: Iterable[int], lanes: int) -> Iterator[Node]:
        place = const(0)
        with ExitStack() as loops:
            for n in order:
                width, length = lanes if n == len(self.axes) - 1 else 1, self.lengths[n]
                done = loops.enter_context(emit.loop(ceil_div(length, width))) * width
                count = minimum(length - done, width) if width > 1 else None
                emit.enter(Span(self.axes[n], self.starts[n] + done, width, count=count))
                place += done * times(self.lengths[n + 1 :])
            yield place


def windowed(root: Node) -> set[Node]:
    """Return the axes that an index is computed from."""
    indices = (index for read in loads([root]) for index in read.args if index.op != "axis")
    return {axis for index in indices for axis in index.axes}


def fetch_windows(emit: CpuEmitter, root: Node) -> None:
    """Windows move through their array, but in runs too short for the processor to notice."""
    assert emit.span
    for read in (read for read in loads([root]) if read.args and not loads(read.args)):
        if read.args[-1].op != "axis" and emit.span.axis in read.args[-1].axes:
            emit.prefetch(read.data, read.args, const(_WINDOW_AHEAD), 2 * emit.span.lanes)


def fetch_ahead(emit: CpuEmitter, root: Node, outer: Box, rows: int) -> None:
    """Prefetch what the current vector of `root` will read, some points of `outer` later."""
    assert emit.span
    fetch_windows(emit, root)
    for read in loads([root]) if outer.axes else ():
        if read.args[-1:] == (emit.span.axis,) and outer.axes[-1] in read.axes:
            later = {outer.axes[-1]: outer.axes[-1] + rows}
            if not any(emit.span.axis in index.axes for index in read.args[:-1]):
                at = tuple(substitute(index, later) for index in read.args)
                emit.prefetch(read.data, at, const(0), 1)


@dataclass(frozen=True)
class Tiling:
    """How long a box is along each axis, and how many boxes cover that axis."""

    axes: tuple[Node, ...]
    sizes: tuple[Node, ...]
    counts: tuple[Node, ...]

    @property
    def capacity(self) -> Node:
        return times(self.sizes)

    @property
    def count(self) -> Node:
        return times(self.counts)

    def box(self, number: Node, limits: Mapping[Node, Node]) -> Box:
        sizes = list(map(planned, self.sizes))
        corner = unravelled(number, list(map(planned, self.counts)))
        starts = tuple(at * size for at, size in zip(corner, sizes, strict=True))
        lengths = (
            maximum(minimum(size, limits.get(axis, axis.extent) - start), 0)
            for axis, size, start in zip(self.axes, sizes, starts, strict=True)
        )
        return Box(self.axes, starts, tuple(lengths))


def tiling(axes: Sequence[Node], most: Node, multiple: Operand = 1) -> Tiling:
    """Make even boxes of about `most` points, whose last side is whole or a `multiple`.

    There is always a box, even if it is empty.
    """
    sizes: list[Node] = []
    counts: list[Node] = []
    for axis in reversed(axes):
        extent = maximum(axis.extent, 1)
        size = ceil_div(extent, ceil_div(extent, most))
        if not sizes:
            size = minimum(rounded_up(size, multiple), extent)
        sizes.insert(0, size)
        counts.insert(0, ceil_div(extent, size))
        most = maximum(most // size, 1)
    return Tiling(tuple(axes), tuple(sizes), tuple(counts))


@dataclass(frozen=True)
class Matrix:
    """A matrix in scratch memory: where it starts, and how far apart its rows are."""

    buffer: Buffer
    start: Node
    spacing: Node
    step: Node = _ONE  # Between its columns.

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.buffer, self.start, self.step, self.spacing)

    def at(self, row: Operand, column: Operand = 0) -> Node:
        return self.start + self.spacing * row + self.step * column

    def part(self, row: Operand, column: Operand) -> "Matrix":
        return Matrix(self.buffer, self.at(row, column), self.spacing, self.step)

    def address(self, row: Operand = 0, column: Operand = 0) -> Node:
        return address_of(self.buffer) + self.at(row, column) * item_size(self.buffer.dtype)


def spacing(columns: Node, dtype: str) -> Node:
    """Return room for a row and a vector that reaches past its end.

    It is an odd number of cache lines, so that the rows use all the sets of a cache.
    """
    line = CACHE_LINE // item_size(dtype)
    return (apply("floordiv", columns + (2 * line - 1), 2 * line) * 2 + 1) * line


def panel(name: str, dtype: str, rows: Node, columns: Node, owners: Node = THREADS) -> Matrix:
    """Return a matrix for each thread."""
    apart = spacing(columns, dtype)
    buffer = shares(name, dtype, owners, rows * apart)
    return Matrix(buffer, THREAD * planned(buffer.shape[1]), planned(apart))


def padded_panel(name: str, dtype: str, rows: Node, columns: Node, used: Node = TRUE) -> Matrix:
    """Return a panel in which a square may reach past the last row."""
    return panel(name, dtype, rounded_up(rows, TERMS), columns, select(used, THREADS, 0))


def words_of(*matrices: Matrix) -> list[Node]:
    """Return what a routine is given for these."""
    return [word for matrix in matrices for word in (matrix.address(), matrix.spacing)]


def matrices_at(emit: CpuEmitter, words: Sequence[Node], dtype: str) -> list[Matrix]:
    """Return the matrices that a routine is given."""
    found = [Matrix(Buffer("matrix", dtype, (), scratch=True), const(0), n) for n in words[1::2]]
    for matrix, address in zip(found, words[::2], strict=True):
        emit.bind(address_of(matrix.buffer), address)
    return found


@dataclass(frozen=True)
class Block:
    """A box of each group. Its terms go into `sums`, which hold nothing yet if it is `fresh`."""

    rows: Box
    columns: Box
    summed: Box
    sums: Matrix
    fresh: Node

    @contextmanager
    def vectors(self, emit: CpuEmitter, lanes: int) -> Iterator[Node]:
        """Repeat the body for each whole vector of the sums, and yield its offset in them."""
        count = ceil_div(self.columns.size, lanes)
        with emit.loop(self.rows.size) as row, emit.loop(count) as vector:
            yield row * self.sums.spacing + vector * lanes
