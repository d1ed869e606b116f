"""A chain, with a warp for each row of a result. It stores no table, and uses no tiles.

The lanes share each table's sum. Then all work out the same weight, and each adds its own columns.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from tvmops.ir.axes import either
from tvmops.ir.graph import (
    TRUE,
    Node,
    apply,
    cast,
    ceil_div,
    const,
    identity,
    maximum,
    select,
    times,
    walk,
)
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.ir.operations import MONOIDS
from tvmops.passes.chains import parts_of
from tvmops.passes.online import finite
from tvmops.schedules.chain import Chain, Consumer, chain
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import WARP, Launch
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.emitter import Variable
from tvmops.schedules.memory import in_bounds
from tvmops.schedules.online import Group

_TEAM = ThreadGroup(const(WARP), const(1))
_SLOTS = 4  # Columns in each lane. A wider result takes more warps, which repeat the tables.


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    c = chain(nest)
    alike: dict[frozenset[Node], list[Consumer]] = defaultdict(list)
    for consumer in c.consumers:
        alike[frozenset(parts_of(consumer.total)[1])].append(consumer)
    launches = [
        _reductions(c, group, summed) if summed else _scatter(c, *group)
        for summed, group in alike.items()
    ]
    return Schedule(TRUE, launches)


@contextmanager
def _pairs(
    emit: CudaEmitter,
    c: Chain,
    consumers: Sequence[Consumer],
    ranges: Mapping[Node, tuple[Node, Node]],
) -> Iterator[None]:
    """Repeat the body, with the tables at hand, at each live point. A range is (start, count)."""
    with ExitStack() as loops:
        for along, (start, count) in ranges.items():
            emit.bind(along, start + loops.enter_context(emit.loop(count)))
        with emit.when(either(consumer.guard for consumer in consumers)), emit.scope():
            for leaf in (n for n in walk(x.total for x in consumers) if n in c.tables):
                emit.bind(leaf, _element(emit, c.tables[leaf]))
            yield


def _element(emit: CudaEmitter, table: Node) -> Node:
    along, fold = table.args[1], Fold(emit, Group([table]), many=True)
    with emit.stride(THREAD, along.extent, const(WARP)) as (_, point):
        emit.bind(along, point)
        fold.take(lambda update: update())
    return fold.finish(_TEAM)[table]


def _scatter(c: Chain, consumer: Consumer) -> Launch:
    shared = {along: c.shared(along) for along in c.pairs.axes}
    apart = [select(test, 1, along.extent) for along, test in shared.items()]

    def task(emit: CudaEmitter, number: Node) -> None:
        starts = zip(shared.items(), unravelled(number, apart), strict=True)
        ranges = {along: (start, select(test, along.extent, 1)) for (along, test), start in starts}
        with _pairs(emit, c, [consumer], ranges):
            update = consumer.written(consumer.term)
            with emit.when(THREAD.equals(0) & in_bounds(update.buffer, update.axes)):
                emit.store(update)

    return Launch(times(apart), const(WARP), task)


def _reductions(c: Chain, consumers: Sequence[Consumer], summed: frozenset[Node]) -> Launch:
    chunks = const(1)
    for width in (consumer.width for consumer in consumers if consumer.width is not None):
        chunks = maximum(chunks, ceil_div(width.extent, _SLOTS * WARP))
    kept = [along for along in c.pairs.axes if along not in summed]
    counts = [*(along.extent for along in kept), chunks]
    ranges = {along: (const(0), along.extent) for along in c.pairs.axes if along in summed}

    def task(emit: CudaEmitter, number: Node) -> None:
        *point, chunk = unravelled(number, counts)
        emit.bind_all(dict(zip(kept, point, strict=True)))
        row = _Row(emit, c, consumers, chunk * (_SLOTS * WARP) + THREAD)
        with _pairs(emit, c, consumers, ranges):
            row.take()
        row.store()

    return Launch(times(counts), const(WARP), task)


class _Row:
    """One lane's running values. Sums are in float64, so that their error does not grow."""

    def __init__(
        self, emit: CudaEmitter, c: Chain, consumers: Sequence[Consumer], column: Node
    ) -> None:
        self._emit, self._c, self._column = emit, c, column
        self._peaks = [x.total for x in consumers if x.total in c.peaks]
        self._states: dict[tuple[Consumer, int], Variable] = {}
        for consumer in consumers:
            wide = consumer.total.op == "sum" and "float" in consumer.total.dtype
            start = const(0, "float64") if wide else identity(consumer.total)
            for slot in range(1 if consumer.width is None else _SLOTS):
                self._states[consumer, slot] = Variable(emit, start)

    def _values(self, slot: int = 0) -> dict[Node, Node]:
        own = ((x, s) for (x, n), s in self._states.items() if n == slot or x.width is None)
        return {consumer.total: state.get() for consumer, state in own}

    @contextmanager
    def _at(self, consumer: Consumer, slot: int) -> Iterator[None]:
        width, column = consumer.width, self._column + slot * WARP
        with self._emit.when(TRUE if width is None else column < width.extent), self._emit.scope():
            self._emit.bind_all({} if width is None else {width: column})
            yield

    def take(self) -> None:
        emit, old = self._emit, self._values()
        peaks = {peak: maximum(peak.args[0], old[peak]) for peak in self._peaks}
        if peaks:
            before, after = ({p: finite(given[p]) for p in peaks} for given in (old, peaks))
            with emit.when(either(apply("ne", peaks[peak], old[peak]) for peak in peaks)):
                correct = partial(self._c.online.corrected, old=before, new=after)
                new = [correct(self._values(slot)) | peaks for slot in range(_SLOTS)]
                for (consumer, slot), state in self._states.items():
                    if consumer.total in new[slot]:
                        state.set(new[slot][consumer.total])
            emit.bind_all(after)
        for (consumer, slot), state in self._states.items():
            if consumer.total not in peaks:
                for node in walk([consumer.term], emit):  # What the slots share.
                    if consumer.width not in node.axes and "float" in node.dtype:
                        emit.value(node)
                with self._at(consumer, slot):
                    total = state.get()
                    term = cast(consumer.term, total.dtype)
                    state.set(apply(MONOIDS[consumer.total.op].combine, term, total))

    def store(self) -> None:
        for consumer, slot in (key for key in self._states if key[0].store):
            first = self._column.equals(0) if consumer.width is None else TRUE
            with self._emit.when(first), self._at(consumer, slot):
                value = self._c.finished(consumer.total, self._values(slot))
                self._emit.store(consumer.written(cast(value, consumer.total.dtype)))
