"""The elementwise work on a tile: its peaks, the sums with no width, and the consumers' weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tvmops.ir.graph import FALSE, TRUE, Node, apply, cast, identity, select
from tvmops.ir.operations import MONOIDS
from tvmops.passes.chains import parts_of
from tvmops.passes.online import finite
from tvmops.schedules.chain import Consumer
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.chain.masks import Tiles
from tvmops.schedules.cuda.chain.pairs import BlockPairs
from tvmops.schedules.cuda.chain.passes import ChainPass
from tvmops.schedules.cuda.chain.pipeline import finite_part
from tvmops.schedules.cuda.chain.totals import Totals
from tvmops.schedules.cuda.emitter import CudaEmitter, Registers
from tvmops.schedules.cuda.tiles.fragments import Fragments, column_of
from tvmops.schedules.cuda.tiles.spans import Span


@dataclass(frozen=True)
class Weights:
    """A consumer's left operand. It is `spoilt` if some were not finite, and have been left out."""

    tile: Fragments
    spoilt: Node


@dataclass(frozen=True)
class TileMap:
    """`tables` has the sums of each table in the `tile`, before their factors."""

    emit: CudaEmitter
    p: ChainPass
    b: Blocking
    pairs: BlockPairs
    totals: Totals
    tile: Span
    tables: Mapping[Node, Fragments]

    def run(self, tiles: Tiles, careful: bool) -> dict[Consumer, Weights]:
        emit, p, totals, shape = self.emit, self.p, self.totals, (self.b.strip, self.b.columns)
        scores = self._raise_peaks(tiles)
        plain = [x.total for x in p.narrow if x.total not in p.c.peaks]
        recent = {
            total: Registers(emit, total.dtype, shape[0] // 8, identity(total)) for total in plain
        }
        lefts = {x: product.f.left for x, product in p.wide.items() if product.f}
        lefts |= {p.scatter: p.scatter.term} if p.scatter else {}
        weights = {x: Fragments(emit, left.dtype, shape, None) for x, left in lefts.items()}
        for whole in tiles.versions(self.tile):
            with self._each_pair(whole) as (at, exists):
                self.bind_peaks(at[0])
                emit.bind_all({score: own[at] for score, own in scores.items()})
                for total, own in recent.items():
                    term = select(exists, parts_of(total)[0], identity(total))
                    own[at[0]] = apply(MONOIDS[total.op].combine, term, own[at[0]])
                for x, left in lefts.items():
                    weights[x][at] = select(exists, left, 0)
        with emit.unrolled(shape[0] // 8) as row:
            for total, own in recent.items():
                old = totals.narrow[total][row]
                totals.narrow[total][row] = apply(
                    MONOIDS[total.op].combine, cast(own[row], old.dtype), old
                )
        return {x: self._operand(x, tile, careful) for x, tile in weights.items()}

    def bind_tables(self, sums: Mapping[Node, Node]) -> None:
        for leaf, product in self.p.tables.items():
            self.emit.bind(leaf, product.f.finished(sums[leaf]) if product.f else sums[leaf])

    def bind_peaks(self, row: Node) -> None:
        self.emit.bind_all({peak: finite(self.totals.narrow[peak][row]) for peak in self.p.c.peaks})

    def _operand(self, consumer: Consumer, tile: Fragments, careful: bool) -> Weights:
        product, spoilt = self.p.wide.get(consumer), FALSE
        if product:
            if careful and product.may_spoil:
                spoilt = finite_part(self.emit, product, tile.values)
            tile.values = product.unit.as_weights(self.emit, tile.values)
        return Weights(tile, spoilt)

    def _raise_peaks(self, tiles: Tiles) -> dict[Node, Fragments]:
        """Return the scores whose peaks they are."""
        emit, peaks, shape = self.emit, self.p.c.peaks, (self.b.strip, self.b.columns)
        if not peaks:
            return {}
        scores = {peak.args[0]: Fragments(emit, peak.dtype, shape, None) for peak in peaks}
        highest = {
            peak: Registers(emit, peak.dtype, shape[0] // 8, identity(peak)) for peak in peaks
        }
        for whole in tiles.versions(self.tile):
            with self._each_pair(whole) as (at, exists):
                for peak, own in highest.items():
                    scores[peak.args[0]][at] = score = select(exists, peak.args[0], identity(peak))
                    own[at[0]] = apply("max", score, own[at[0]])
        with self.pairs.each_row() as row:
            self.totals.rise(row, {peak: own[row] for peak, own in highest.items()})
        return scores

    @contextmanager
    def _each_pair(self, whole: bool) -> Iterator[tuple[tuple[Node, Node], Node]]:
        """Yield each of the thread's rows and slots, and the test that the tile has that column."""
        with self.pairs.each_slot(self.tile, whole) as slot, self.pairs.each_row() as row:
            self.bind_tables({leaf: sums[row, slot] for leaf, sums in self.tables.items()})
            yield (row, slot), TRUE if whole else column_of(slot) < self.tile.count
