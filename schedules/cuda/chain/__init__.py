"""A chain, as FlashAttention-2 has it: each warp keeps its rows' scores and sums in registers.

A pass has a quick and a careful kernel. The first needs plain, aligned operands, and lets a masked
0 meet a NaN. The second takes anything, and does the tasks that the first has left.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tvmops.ir.graph import FALSE, TRUE, Buffer, Node, cast, const, load, select, times
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest, Store
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.schedules.chain import chain
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.chain import consumers, tables
from tvmops.schedules.cuda.chain.blocking import Blocking, blocking
from tvmops.schedules.cuda.chain.masks import Tiles
from tvmops.schedules.cuda.chain.pairs import BlockPairs
from tvmops.schedules.cuda.chain.passes import SLABS, ChainPass, passes
from tvmops.schedules.cuda.chain.pipeline import Asynchronous, Careful, Pipeline, SharedLayout
from tvmops.schedules.cuda.chain.tile_map import TileMap
from tvmops.schedules.cuda.chain.totals import Parts, Totals
from tvmops.schedules.cuda.emitter import OWN, CudaEmitter, on_host, small
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.tiles.fragments import Fragments
from tvmops.schedules.cuda.tiles.spans import Run, Span
from tvmops.schedules.emitter import Variable


def schedule(half: str | None, nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    return Schedule(TRUE, [step for p in passes(chain(nest), half) for step in _launches(p, knobs)])


def _launches(p: ChainPass, knobs: Mapping[str, int]) -> Iterator[Launch]:
    b = blocking(p, knobs)
    parts, taken = Parts.of(p, b.parts), FALSE
    left_over = Buffer("@left_over", BOOL, (b.tasks,), temporary=True, scratch=True)

    def quick(layout: SharedLayout, emit: CudaEmitter, number: Node) -> None:
        spoilt = Variable(emit, ~p.copyable)
        with emit.when(p.copyable):
            found = _Task(emit, layout.p, layout.b, parts, careful=False).run(number)
            spoilt.set(emit.ask("any_thread", BOOL, found))
        with emit.when(OWN.equals(0)):
            emit.store(Store(left_over, (number,), spoilt.get()))

    def careful(layout: SharedLayout, emit: CudaEmitter, number: Node) -> None:
        with emit.when(TRUE if p.copyable is FALSE else load(left_over, (number,))):
            _Task(emit, layout.p, layout.b, parts, careful=True).run(number)

    def launch(body: Callable[..., None], layout: SharedLayout, runs: Node) -> Launch:
        tasks, threads = select(runs, b.tasks, 0), layout.b.threads
        return Launch(tasks, const(threads), partial(body, layout), layout.bytes, threads)

    if p.copyable is not FALSE:
        # Narrow heads get kernels with no loop over chunks, whose tensor cores wait for less.
        for own in map(p.quick, range(1, SLABS + 1) if p.on_tensor_cores else ()):
            layout = SharedLayout(own, b.fitted(own, one_chunk=True))
            yield launch(quick, layout, (fits := own.is_one_chunk & layout.resident) & ~taken)
            taken |= fits
        own = p.halved().quick() if len(p.wide) > 1 else p.quick()
        yield launch(quick, SharedLayout(own, b.fitted(own)), ~taken)
    yield launch(careful, SharedLayout(own := p.halved(), b.fitted(own, careful=True)), TRUE)
    if not p.scatter:
        yield parts.launch()


@dataclass(frozen=True)
class _Task:
    emit: CudaEmitter
    p: ChainPass
    b: Blocking
    parts: Parts
    careful: bool

    def run(self, number: Node) -> Node:
        """Return the test that this thread has met something that needs the careful kernel."""
        emit, b = self.emit, self.b
        emit.flushes = self.p.on_tensor_cores
        part = cast(small(number) % small(on_host(b.parts)), INDEX)
        totals, spoilt = Totals(emit, self.p, b, self.parts, part), Variable(emit, FALSE)
        with emit.rolled(small(on_host(times(b.in_turn)))) as turn:
            self._block(self._enter(number, turn), totals, small(part), spoilt)
        if self.p.scatter:
            return FALSE
        with emit.scope():
            spoilt.set(totals.finish(self._enter(number, small(0))) | spoilt.get())
        return spoilt.get()

    def _enter(self, task: Node, turn: Node) -> BlockPairs:
        """Go to a point of the batch, and a block."""
        emit, p, b, axes = self.emit, self.p, self.b, self.p.c.pairs
        emit.forget()
        unit = small(emit.ask("opaque", INDEX, task)) // small(on_host(b.parts))
        own, later = (
            unravelled(n, [small(on_host(count)) for count in counts])
            for n, counts in ((unit, b.apart), (turn, b.in_turn))
        )
        *point, block = (cast(x + y, INDEX) for x, y in zip(own, later, strict=True))
        emit.bind_all(dict(zip(axes.batch, point, strict=True)))
        emit.hoist(p.roots, axes.batch)
        # Under a causal mask the last queries have the most work, so they go first.
        block = block if p.c.consumers[0].adds or p.swapped else on_host(b.apart[-1]) - 1 - block
        rows = Run.of([axes.outer]).span(block, b.rows)
        return BlockPairs(emit, p, b, rows, 2 * SharedLayout(p, b).slot)

    def _block(self, pairs: BlockPairs, totals: Totals, part: Node, spoilt: Variable) -> None:
        emit, b = self.emit, self.b
        tiles = Tiles(emit, self.p.c, b, pairs.rows, part)
        pipeline = (Careful if self.careful else Asynchronous)(
            emit, SharedLayout(self.p, b), pairs.rows
        )
        current = Variable(emit, tiles.live_from(tiles.first))
        pipeline.begin(tiles.span(current.get()))
        with emit.repeat(lambda: current.get() < tiles.end):
            emit.forget(*self.p.c.pairs.batch if b.tight else ())
            tile = tiles.span(number := current.get())
            current.set(tiles.live_from(number + 1))
            self._tile(pairs, totals, tiles, pipeline, (tile, tiles.span(current.get())), spoilt)
            totals.end_tile()

    def _tile(
        self,
        pairs: BlockPairs,
        totals: Totals,
        tiles: Tiles,
        pipeline: Pipeline,
        both: tuple[Span, Span],
        spoilt: Variable,
    ) -> None:
        emit, p, b, (tile, following) = self.emit, self.p, self.b, both
        with pairs.sharing_columns(tile):
            filled = {leaf: self._table(leaf, pairs, pipeline, both, spoilt) for leaf in p.tables}
        m = TileMap(emit, p, b, pairs, totals, tile, filled)
        weights = m.run(tiles, self.careful)
        for consumer, product in p.wide.items():
            if product.f:
                consumers.multiply(m, consumer, weights[consumer], pipeline, following)
            else:
                consumers.term_by_term(m, consumer)
        if p.scatter:
            consumers.scatter(m, p.scatter, weights[p.scatter])

    def _table(
        self,
        leaf: Node,
        pairs: BlockPairs,
        pipeline: Pipeline,
        both: tuple[Span, Span],
        spoilt: Variable,
    ) -> Fragments:
        emit, product, table = self.emit, self.p.tables[leaf], self.p.c.tables[leaf]
        if not product.f:
            emit.do("barrier")  # All have done with the last tile's columns.
            return tables.term_by_term(emit, table, self.b, pairs, both[0])
        sums = tables.multiplied(emit, table, product, self.b, pipeline, both)
        if product.may_spoil and self.careful:
            tables.mended(emit, product, sums, pairs, both[0])
        elif product.may_spoil:
            spoilt.set(spoilt.get() | sums.any_not_finite())
        return sums
