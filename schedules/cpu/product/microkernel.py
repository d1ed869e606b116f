"""The routines that every product of a kernel shares. They see only packed matrices."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tvmops.ir.graph import Node, apply, bits_as, cast, ceil_div, const, intern, select
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.contraction import ABSENT
from tvmops.schedules.cpu.emitter import CACHE_LINE, CpuEmitter
from tvmops.schedules.cpu.matrix_unit import MatrixUnit
from tvmops.schedules.cpu.product.boxes import Matrix, matrices_at, spacing, words_of
from tvmops.schedules.cpu.schedule import Machine
from tvmops.schedules.emitter import Variable

_UNROLL = 4  # Only for the largest tile, which does nearly all the work.
_MOST_ROWS = 12  # Each row of a tile takes an address register.


@dataclass(frozen=True)
class Microkernel:
    """Adds `left @ right` to `sums`, in tiles of at most `rows` by `vectors` registers.

    Each sum takes its terms in order, in one fused multiply-add each, whatever its tile.
    """

    dtype: str
    lanes: int
    rows: int
    vectors: int
    depth: int  # The most terms in a call. The left's rows are then a constant distance apart,
    strided: bool = False  # unless this lets it lie in any way.
    unit: type[MatrixUnit] | None = None  # One that may take its place.

    def of(self, dtype: str) -> "Microkernel":
        """A panel has room for only one cache line past the end of a row."""
        return replace(self, dtype=dtype, lanes=min(self.lanes, CACHE_LINE // item_size(dtype)))

    def call(
        self,
        emit: CpuEmitter,
        left: Matrix,
        right: Matrix,
        sums: Matrix,
        sizes: Sequence[Node],
        fresh: Node,
        masked: bool,
    ) -> None:
        """`sizes` are the rows, columns and depth. Sums that are `fresh` hold nothing yet."""
        flags = cast(fresh, INDEX), const(masked)
        emit.call(self, *words_of(left, right, sums), left.step, *sizes, *flags)

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        left, right, sums = matrices_at(emit, words[:6], self.dtype)
        step, rows, columns, depth, fresh, masked = words[6:]
        packed = replace(left, spacing=spacing(const(self.depth), self.dtype))
        left = replace(left, step=step) if self.strided else packed
        with emit.when(columns % self.lanes > 0), emit.loop(depth) as k:
            emit.write(right.buffer, right.at(k, columns), const(0, self.dtype), self.lanes)
        for height, top in runs(emit, rows, self.rows):
            for width, first in runs(emit, ceil_div(columns, self.lanes), self.vectors):
                column = first * self.lanes
                a, b, c = left.part(top, 0), right.part(0, column), sums.part(top, column)
                tile = self._tile(emit, a, b, c, depth, height, width)
                together = functools.reduce(operator.add, tile.values())
                spoilt = (masked > 0) & apply("any", apply("isnan", together))
                with emit.when(spoilt):
                    careful = _Careful(self.dtype, self.lanes)
                    sizes = const(height), const(width), depth
                    emit.call(careful, *words_of(a, b, c), a.step, *sizes, fresh)
                for adding in False, True:
                    with emit.when(~spoilt & fresh.equals(int(not adding))):
                        for place, value in tile.items():
                            old = emit.read(c.buffer, place, self.lanes) if adding else 0
                            emit.write(c.buffer, place, value + old, self.lanes)

    def _tile(
        self,
        emit: CpuEmitter,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        depth: Node,
        height: int,
        width: int,
    ) -> dict[Node, Node]:
        """Return the sums of one tile, by their places."""
        lanes, zero = self.lanes, const(0, self.dtype)
        tile = [[Variable(emit, zero, lanes) for _ in range(width)] for _ in range(height)]
        whole = (height, width) == (self.rows, self.vectors)
        for i in range(height):
            emit.prefetch(c.buffer, (), c.at(i), width * lanes)
        for k in _steps(emit, depth, _UNROLL if whole else 1):
            vectors = [emit.read(b.buffer, b.at(k, j * lanes), lanes) for j in range(width)]
            for i, row in enumerate(tile):
                number = emit.read(a.buffer, a.at(i, k))
                for total, vector in zip(row, vectors, strict=True):
                    total.set(apply("fma", number, vector, total.get()))
        return {c.at(i, j * lanes): tile[i][j].get() for i in range(height) for j in range(width)}


def microkernel_for(dtype: str, machine: Machine, knobs: Mapping[str, int]) -> Microkernel:
    vectors = knobs.get("vectors", machine.registers // 8)
    # Beside its sums, a tile holds one row of the right panel and one number of the left.
    rows = min((machine.registers - vectors - 1) // vectors, _MOST_ROWS)
    return Microkernel(
        dtype, machine.lanes, rows, vectors, knobs.get("depth", 384), unit=machine.matrix_unit
    ).of(dtype)


def _steps(emit: CpuEmitter, count: Node, unroll: int) -> Iterator[Node]:
    """Yield a loop's counter for each copy of its body."""
    with emit.loop(count // unroll, "k") as turn:
        yield from (turn * unroll + i for i in range(unroll))
    if unroll > 1:
        with emit.loop(count % unroll, "k") as i:
            yield count - count % unroll + i


def runs(emit: CpuEmitter, count: Node, most: int) -> Iterator[tuple[int, Node]]:
    """Cover a count with runs of `most`, and then of powers of 2. Yield a length and a start."""
    done = const(0)
    for length in most, *(n for n in (8, 4, 2, 1) if n < most):
        with emit.loop((count - done) // length) as i:
            yield length, done + i * length
        done = count - (count - done) % length


@dataclass(frozen=True)
class _Careful:
    """Does a tile again without its absent terms, one of which may have been 0 times infinity."""

    dtype: str
    lanes: int

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        a, b, c = matrices_at(emit, words[:6], self.dtype)
        (step, height, width, depth, fresh), lanes = words[6:], self.lanes
        a = replace(a, step=step)
        integer = f"int{8 * item_size(self.dtype)}"
        absent = bits_as(const(ABSENT, self.dtype), integer)
        with emit.loop(height) as i, emit.loop(width) as j:
            total = Variable(emit, const(0, self.dtype), lanes)
            with emit.loop(depth, "k") as k:
                pair = (
                    emit.read(a.buffer, a.at(i, k)),
                    emit.read(b.buffer, b.at(k, j * lanes), lanes),
                )
                x, y = (bits_as(value, integer).equals(absent) for value in pair)
                total.set(select(x | y, total.get(), apply("fma", *pair, total.get())))
            old = select(fresh > 0, 0, emit.read(c.buffer, c.at(i, j * lanes), lanes))
            emit.write(c.buffer, c.at(i, j * lanes), total.get() + old, lanes)


@dataclass(frozen=True)
class Transposition:
    """Turns a strip of `lanes` rows into as many columns, in whole squares."""

    dtype: str
    lanes: int

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        """Take the strip, its destination, and its length."""
        strip, to = matrices_at(emit, words[:4], self.dtype)
        lanes, half = self.lanes, self.lanes // 2
        with emit.loop(ceil_div(words[4], lanes)) as square:
            rows = [
                emit.read(strip.buffer, strip.at(i, square * lanes), lanes) for i in range(lanes)
            ]
            for _ in range(half.bit_length()):  # So many perfect shuffles transpose a square.
                pairs = zip(rows[:half], rows[half:], strict=True)
                rows = [self._zipped(pair, first) for pair in pairs for first in (0, half)]
            for i, row in enumerate(rows):
                emit.write(to.buffer, to.at(square * lanes + i), row, lanes)

    def _zipped(self, pair: Sequence[Node], first: int) -> Node:
        order = tuple(first + i // 2 + i % 2 * self.lanes for i in range(self.lanes))
        return intern("lanes", self.dtype, tuple(pair), order)
