"""Finds the tiles that a pass's masks leave something in, and those that need no test."""

from collections.abc import Iterator
from dataclasses import replace

from tvmops.ir.factors import facts_of
from tvmops.ir.graph import FALSE, TRUE, Node, cast, ceil_div, loads, minimum, select
from tvmops.ir.intervals import outcomes
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.schedules.chain import Chain
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.emitter import OWN, CudaEmitter, on_host, small
from tvmops.schedules.cuda.tiles.spans import Run, Span
from tvmops.schedules.emitter import Variable

_LONGEST_LEAP = 1 << 20  # Tiles.


class Tiles:
    """A task's tiles, by their numbers. One at the `end` or later is empty."""

    def __init__(self, emit: CudaEmitter, c: Chain, b: Blocking, rows: Span, part: Node) -> None:
        self._emit, self._c, self._b, self._rows = emit, c, b, rows
        each, count = (
            small(on_host(ceil_div(n, b.columns))) for n in (b.part_points, c.pairs.inner.extent)
        )
        self.first, self.end = part * each, minimum(part * each + each, count)

    def span(self, number: Node) -> Span:
        span = Run.of([self._c.pairs.inner]).span(number, self._b.columns)
        return replace(span, count=select(number < self.end, span.count, 0))

    def live_from(self, first: Node) -> Node:
        """Return the first tile from this one on that has a live pair. It leaps over gaps."""
        emit = self._emit
        if self._c.live is TRUE:
            return first
        number, leap, found = (Variable(emit, start) for start in (first, small(1), FALSE))
        with emit.repeat(lambda: ~found.get() & (number.get() < self.end)):
            tile, length = self.span(at := number.get()), leap.get()
            end = minimum(tile.start + cast(length, INDEX) * self._b.columns, tile.run.size)
            always, ever = self._outcomes(self._c.live, (tile.start, end - 1))
            with emit.when(ever & length.equals(1)):
                found.set(self._has_a_pair(tile, always))
            number.set(select(~ever | (length.equals(1) & ~found.get()), at + length, at))
            leap.set(select(ever, 1, minimum(length * 2, _LONGEST_LEAP)))
        return number.get()

    def versions(self, tile: Span) -> Iterator[bool]:
        """Yield for each copy of a tile's body, whether it is the one that tests no index."""
        whole, ends = (
            tile.count.equals(self._b.columns),
            (tile.start, tile.start + (self._b.columns - 1)),
        )
        for test in self._c.index_tests:
            whole &= self._outcomes(test, ends)[0]
        for runs, facts in (whole, facts_of(self._c.index_tests)), (~whole, {}):
            with self._emit.when(runs), self._emit.scope():
                self._emit.assume(facts)
                yield runs is whole

    def _outcomes(self, test: Node, inner: tuple[Node, Node]) -> tuple[Node, Node]:
        pairs, rows = self._c.pairs, self._rows
        outer = rows.start, rows.start + cast(rows.count - 1, INDEX)
        return outcomes(test, {pairs.outer: outer, pairs.inner: inner})

    def _has_a_pair(self, tile: Span, always: Node) -> Node:
        """Where the data decides, try one pair, and then let the threads look through all."""
        emit, live, columns = self._emit, self._c.live, self._b.columns
        if all(read.axes.isdisjoint(self._c.pairs.axes[-2:]) for read in loads([live])):
            return TRUE
        seen = Variable(emit, always)
        with emit.scope():
            self._rows.enter(emit, small(0))
            tile.enter(emit, small(0))
            seen.set(always | live)
        with emit.when(~seen.get()):
            with emit.stride(OWN, self._rows.count * columns, small(self._b.threads)) as (_, pair):
                self._rows.enter(emit, pair // columns)
                tile.enter_nearest(emit, pair % columns)
                seen.set(seen.get() | live)
            seen.set(emit.ask("any_thread", BOOL, seen.get()))
        return seen.get()
