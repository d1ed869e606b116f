"""Tells which tiles a chain's masks leave empty, and which need no test."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvmops.ir.factors import facts_of
from tvmops.ir.graph import FALSE, TRUE, Node, apply, cast, const, select
from tvmops.ir.intervals import outcomes
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.chain import Chain
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.product.boxes import Box
from tvmops.schedules.emitter import Variable


def _outcomes(test: Node, *boxes: Box) -> tuple[Node, Node]:
    return outcomes(test, {b.axes[0]: (b.starts[0], b.starts[0] + (b.size - 1)) for b in boxes})


@contextmanager
def unless_empty(
    emit: CpuEmitter, c: Chain, strip: Box, columns: Box, lanes: int
) -> Iterator[None]:
    """Run the body if a pair of the tile is live. Where indices cannot tell, look for one."""
    if c.live is TRUE:
        yield
        return
    always, ever = _outcomes(c.live, strip, columns)
    found = Variable(emit, cast(always, INDEX))
    down, across = (strip, columns) if contiguous(c.live) is c.pairs.inner else (columns, strip)
    with emit.when(ever & ~always), across.vectors(emit, lanes), emit.when(found.get().equals(0)):
        assert emit.span
        emit.hoist([c.live], down.axes[0])
        seen = Variable(emit, const(0, "int32"), lanes)
        with down.points(emit):
            seen.set(select(c.live, const(1, "int32"), seen.get()))
        found.set(cast(apply("any", emit.span.fresh() & (seen.get() > 0)), INDEX))
    with emit.when(found.get() > 0):
        yield


def versions(emit: CpuEmitter, c: Chain, strip: Box, columns: Box) -> Iterator[None]:
    """Yield for each copy of a tile's body: one that tests no index, and one that does."""
    whole = TRUE
    for test in c.index_tests:
        whole &= _outcomes(test, strip, columns)[0]
    for runs, facts in (whole, facts_of(c.index_tests)), (~whole, {}):
        if runs is not FALSE:
            with emit.when(runs), emit.scope():
                emit.assume(facts)
                yield
