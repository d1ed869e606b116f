"""Fills a tile of a table. It has a row for each inner point, and an outer point in each lane."""

from dataclasses import dataclass

from tvmops.ir.factors import sides
from tvmops.ir.graph import Node, apply, cast, ceil_div, const, identity, maximum, minimum, select
from tvmops.ir.nest import Pairs
from tvmops.ir.operations import MONOIDS
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.contraction import operands
from tvmops.schedules.cpu.chain.blocking import FEW, STRIP
from tvmops.schedules.cpu.chain.operands import Operand, Panels
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import Box, matrices_at, padded_panel, words_of
from tvmops.schedules.cpu.product.direct import added
from tvmops.schedules.cpu.product.microkernel import Microkernel
from tvmops.schedules.cpu.product.paired import Multiplier
from tvmops.schedules.emitter import Variable, iota


@dataclass(frozen=True)
class Tile:
    """Some pairs. `first` is the strip's place in its block."""

    strip: Box
    columns: Box
    first: Node


class Producer:
    """An element gets the same bits in every chain, whichever axis is the outer one."""

    def __init__(
        self,
        table: Node,
        pairs: Pairs,
        panels: tuple[Panels, Panels],
        microkernel: Microkernel,
        columns: Node,
    ) -> None:
        microkernel = microkernel.of(table.dtype)
        self._table, self._pairs, self._microkernel = table, pairs, microkernel
        self._columns, (term, along) = columns, table.args
        # The second half takes a long sum's later blocks.
        self.tile = padded_panel("@tile", table.dtype, 2 * columns, const(STRIP))
        pair = sorted((pairs.outer, pairs.inner), key=lambda axis: axis.order)
        self._sides = None
        if table.op == "sum" and sides(term, pair):
            found = operands(term, *(frozenset([axis]) for axis in pair))
            outer, inner = (Operand(found[pair.index(a)], along) for a in pairs.axes[-2:])
            self._masked = outer.masked or inner.masked
            most = columns, const(STRIP), minimum(along.extent, microkernel.depth)
            values = inner.side.value, outer.side.value
            self._multiplier = Multiplier(
                microkernel, values, self._masked, most, along.extent >= SIDE
            )
            self._sides = (
                panels[1].plain(inner),
                panels[0].plain(outer),
                panels[0].transposed(outer),
            )

    def fill(self, emit: CpuEmitter, tile: Tile) -> None:
        depth, most = self._table.args[1].extent, self._microkernel.depth
        with emit.loop(maximum(ceil_div(depth, most), 1), "block") as block:
            start, count = block * most, minimum(depth - block * most, most)
            if self._sides:
                self._multiply(emit, tile, start, count)
            else:
                self._directly(emit, tile, start, count)

    def _multiply(self, emit: CpuEmitter, tile: Tile, start: Node, count: Node) -> None:
        assert self._sides
        (inner, outer, turned), kernel = self._sides, self._microkernel
        left, sizes = inner.part(0, start), (tile.columns.size, tile.strip.size, count)
        few = minimum(self._pairs.outer.extent, self._pairs.inner.extent) <= FEW * (
            not self._masked
        )
        with emit.when(few):
            matrices = words_of(left, outer.part(tile.first, start), self.tile)
            emit.call(
                _Dots(kernel.dtype, kernel.lanes), *matrices, *sizes, cast(start.equals(0), INDEX)
            )
        with emit.when(~few):
            right = turned.part(start, tile.first)
            self._multiplier.begin(emit, left, tile.columns.size, count)
            self._multiplier.add(emit, left, right, self.tile, sizes, start.equals(0))

    def _directly(self, emit: CpuEmitter, tile: Tile, start: Node, count: Node) -> None:
        (term, along), combine = self._table.args, MONOIDS[self._table.op].combine
        buffer, own = self.tile.buffer, self.tile.part(select(start > 0, self._columns, 0), 0)
        with emit.loop(tile.columns.size) as row:
            emit.fill(buffer, own.at(row), identity(self._table), STRIP)
        with tile.strip.vectors(emit, STRIP), Box((along,), (start,), (count,)).points(emit):
            emit.hoist([term], self._pairs.inner)
            with tile.columns.points(emit) as row:
                old = emit.read(buffer, own.at(row), STRIP)
                new = added(term, old) if combine == "add" else apply(combine, term, old)
                emit.fill(buffer, own.at(row), new, STRIP)
        with emit.when(start > 0), emit.loop(tile.columns.size) as row:
            both = (emit.read(buffer, matrix.at(row), STRIP) for matrix in (self.tile, own))
            emit.fill(buffer, self.tile.at(row), apply(combine, *both), STRIP)


@dataclass(frozen=True)
class _Dots:
    """Adds `left @ right.T` to `sums`, with vectors along the sum."""

    dtype: str
    lanes: int

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        left, right, sums = matrices_at(emit, words[:6], self.dtype)
        (rows, columns, depth, fresh), lanes = words[6:], self.lanes
        whole = depth - depth % lanes

        def pair(i: Node, j: Node, k: Node) -> list[Node]:
            return [emit.read(m.buffer, m.at(at, k), lanes) for m, at in ((left, i), (right, j))]

        with emit.loop(rows) as i, emit.loop(columns) as j:
            total = Variable(emit, const(0, self.dtype), lanes)
            with emit.loop(depth // lanes) as k:
                total.set(apply("fma", *pair(i, j, k * lanes), total.get()))
            with emit.when(whole < depth):
                old, exists = total.get(), iota(lanes, "int32") < cast(depth - whole, "int32")
                total.set(select(exists, apply("fma", *pair(i, j, whole), old), old))
            old = select(fresh > 0, 0, emit.read(sums.buffer, sums.at(i, j)))
            emit.write(sums.buffer, sums.at(i, j), old + emit.fold("add", total.get()), 1)
