"""The elementwise work on a tile, with the reductions that stay in a lane."""

from collections.abc import Sequence

from tvmops.ir.graph import Node, apply, cast, const, loads, maximum
from tvmops.ir.operations import MONOIDS
from tvmops.passes.online import finite
from tvmops.runtime.dtypes import BOOL
from tvmops.schedules.chain import Chain
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cpu.chain.blocking import STRIP
from tvmops.schedules.cpu.chain.masks import versions
from tvmops.schedules.cpu.chain.producers import Tile
from tvmops.schedules.cpu.chain.totals import Totals
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import Matrix, padded_panel
from tvmops.schedules.cpu.product.tiles import pack
from tvmops.schedules.cpu.sweep import running


class TileMap:
    """`given` has the tile of each table. An array over the pairs is transposed into one too."""

    def __init__(
        self, c: Chain, given: dict[Node, Matrix], columns: Node, lanes: int, real: str
    ) -> None:
        self._c, self._columns, self._lanes = c, columns, lanes
        self._saved: dict[Node, Matrix] = {}
        self._strip, pair = (
            padded_panel("@strip", real, const(SIDE), columns),
            set(c.pairs.axes[-2:]),
        )
        self._arrays = {
            read: self._tile(real)
            for read in loads(consumer.term for consumer in c.consumers)
            if pair <= read.axes <= set(c.pairs.axes) and read.dtype in (real, BOOL)
            if contiguous(read) is c.pairs.inner and read.args[-1].axes.isdisjoint([c.pairs.outer])
        }
        self._given = given | self._arrays
        self._scores = {peak.args[0]: self._tile(peak.dtype) for peak in c.peaks}

    def _tile(self, dtype: str) -> Matrix:
        return padded_panel("@tile", dtype, self._columns, const(STRIP))

    def save(self, node: Node) -> Matrix:
        return self._saved.setdefault(node, self._tile(node.dtype))

    def run(self, emit: CpuEmitter, tile: Tile, totals: Totals) -> None:
        c, lanes = self._c, self._lanes
        for read, to in self._arrays.items():
            pack(
                emit,
                cast(read, to.buffer.dtype),
                tile.columns,
                tile.strip,
                to,
                self._strip,
                lanes,
                c.pairs.inner,
            )
        plain = [x.total for x in totals.matrices if x.width is None and x.total not in c.peaks]
        with tile.strip.vectors(emit, lanes) as at:
            place = tile.first + at
            emit.hoist([*self._saved, *c.peaks, *plain], c.pairs.inner)
            if c.peaks:
                old = totals.read(emit, place, lanes)
                found = self._sweep(emit, tile, at, self._given, c.peaks, self._scores)
                peaks = {peak: maximum(found[peak], old[peak]) for peak in c.peaks}
                totals.rise(emit, place, peaks)
                emit.bind_all({peak: finite(value) for peak, value in peaks.items()})
            found = self._sweep(emit, tile, at, self._given | self._scores, plain, self._saved)
            old = totals.read(emit, place, lanes)
            totals.write(
                emit, place, {r: apply(MONOIDS[r.op].combine, found[r], old[r]) for r in plain}
            )
        totals.rescale(emit, tile.first, tile.strip.size)

    def _sweep(
        self,
        emit: CpuEmitter,
        tile: Tile,
        at: Node,
        given: dict[Node, Matrix],
        reductions: Sequence[Node],
        saved: dict[Node, Matrix],
    ) -> dict[Node, Node]:
        """Go down one vector of lanes, and return the reductions over the tile."""
        lanes = self._lanes
        states = {reduction: running(emit, reduction, lanes) for reduction in reductions}
        for _ in versions(emit, self._c, tile.strip, tile.columns):
            with tile.columns.points(emit) as row:
                for node, matrix in given.items():
                    value = emit.read(matrix.buffer, matrix.at(row, at), lanes)
                    emit.bind(node, value > 0 if node.dtype == BOOL else value)
                for reduction, state in states.items():
                    state.add(reduction.args[0])
                for node, matrix in saved.items():
                    emit.fill(matrix.buffer, matrix.at(row, at), node, lanes)
        return {reduction: state.get() for reduction, state in states.items()}
