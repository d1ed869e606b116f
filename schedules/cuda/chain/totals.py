"""A pass's running values: in registers while a task runs, and then in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvmops.ir.axes import either
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    apply,
    axis,
    cast,
    const,
    identity,
    load,
    maximum,
    select,
)
from tvmops.ir.nest import Store
from tvmops.ir.operations import MONOIDS
from tvmops.passes.online import finite
from tvmops.schedules.chain import Consumer
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.chain.pairs import BlockPairs
from tvmops.schedules.cuda.chain.passes import ChainPass
from tvmops.schedules.cuda.emitter import LANE, CudaEmitter, Registers, on_host, small
from tvmops.schedules.cuda.schedule import Launch, each_point
from tvmops.schedules.cuda.thread_group import over_lanes
from tvmops.schedules.cuda.tiles.fragments import QUAD, Fragments, column_of
from tvmops.schedules.cuda.tiles.spans import Run, Span
from tvmops.schedules.emitter import Variable
from tvmops.schedules.memory import address_of


def running_type(p: ChainPass, total: Node) -> str:
    """Sums run in float64, so that their error does not grow, except beside tensor cores."""
    wide = total.op == "sum" and "float" in total.dtype and not p.on_tensor_cores
    return "float64" if wide else total.dtype


@dataclass(frozen=True)
class Parts:
    """Each part's values, by consumer. Where there is only one part, they take no memory."""

    p: ChainPass
    count: Node
    stores: Mapping[Consumer, Store]

    @staticmethod
    def of(p: ChainPass, count: Node) -> "Parts":
        stores = {}
        for x in p.c.consumers if p.summed else ():
            axes = x.indices if x in p.wide else _kept(p)
            shape = select(count > 1, count, 0), *(own.extent for own in axes)
            dtype = x.total.dtype if x in p.wide else running_type(p, x.total)
            stores[x] = Store(Buffer("@parts", dtype, shape, True, scratch=True), axes, x.total)
        return Parts(p, count, stores)

    def read(self, consumer: Consumer, part: Node) -> Node:
        return load(self.stores[consumer].buffer, (part, *self.stores[consumer].axes))

    def write(self, emit: CudaEmitter, consumer: Consumer, part: Node, value: Node) -> None:
        own = self.stores[consumer]
        emit.store(Store(own.buffer, (part, *own.axes), value))

    def launch(self) -> Launch:
        """Merge the parts in order, with a thread for each row and column."""
        p, widest = self.p, const(1)
        for product in p.wide.values():
            widest = maximum(widest, product.along.extent)
        column = axis(widest, [*p.c.pairs.axes, *(product.along for product in p.wide.values())])

        def merge(emit: CudaEmitter) -> None:
            narrow = self._merged(emit, p.narrow, {})
            with emit.when(column.equals(0)):
                _store(emit, p, p.narrow, narrow)
            for consumer, product in p.wide.items():
                assert consumer.store
                with emit.when(
                    (column < product.along.extent) & emit.is_given(consumer.store.buffer)
                ):
                    emit.bind(product.along, column)
                    _store(emit, p, [consumer], narrow | self._merged(emit, [consumer], narrow))

        launch = each_point([*_kept(p), column], merge)
        return replace(launch, tasks=select(self.count > 1, launch.tasks, 0))

    def _merged(
        self, emit: CudaEmitter, consumers: list[Consumer], known: dict[Node, Node]
    ) -> dict[Node, Node]:
        """The peaks go first, unless they are `known`."""
        c = self.p.c
        peaks = [x for x in self.p.narrow if x.total in c.peaks]
        for group in [x for x in consumers if x in peaks], [x for x in consumers if x not in peaks]:
            totals = {
                x: Variable(emit, cast(identity(x.total), self.stores[x].buffer.dtype))
                for x in group
            }
            with emit.loop(on_host(self.count)) as part:
                values = {x.total: self.read(x, part) for x in (*peaks, *consumers)}
                if peaks and group != peaks:
                    old, new = (
                        {peak: finite(own[peak]) for peak in c.peaks} for own in (values, known)
                    )
                    values |= c.online.corrected(values, old, new)
                for x, total in totals.items():
                    total.set(apply(MONOIDS[x.total.op].combine, values[x.total], total.get()))
            known = known | {x.total: total.get() for x, total in totals.items()}
        return known


def _kept(p: ChainPass) -> tuple[Node, ...]:
    return tuple(own for own in p.c.pairs.axes if own not in p.summed)


def _store(
    emit: CudaEmitter, p: ChainPass, consumers: list[Consumer], values: Mapping[Node, Node]
) -> None:
    """A pass has all of a sum's terms, so it writes over the zeros that the CPU would add into."""
    for x in consumers:
        if x.store:
            emit.store(replace(x.store, value=cast(p.c.finished(x.total, values), x.total.dtype)))


class Totals:
    """A thread's. Its share of a `narrow` sum lacks its quad's, until the end.

    A `wide` consumer's sums stay in registers if they are one chunk. Otherwise each chunk goes to
    memory after each tile, and a rise of the peaks leaves the factors that it is `owed`.
    """

    def __init__(
        self, emit: CudaEmitter, p: ChainPass, b: Blocking, parts: Parts, part: Node
    ) -> None:
        self._emit, self._p, self._b, self._parts, self._part = emit, p, b, parts, part
        rows = b.strip // 8
        self.narrow = {
            x.total: Registers(emit, running_type(p, x.total), rows, identity(x.total))
            for x in p.narrow
        }
        self.wide = {
            x: Fragments(
                emit,
                x.total.dtype,
                (b.strip, own.chunk),
                identity(x.total),
                own.unit.compensates and x.total.op == "sum" and "float" in x.total.dtype,
            )
            for x, own in p.wide.items()
        }
        self._owed = {
            x: Registers(emit, x.total.dtype, rows, 1)
            for x in p.wide
            if x.total in p.c.online.moved
        }
        self._fresh = Variable(emit, TRUE)
        for x in p.wide:  # A single part adds up in the consumer's own memory.
            assert x.store and x.store.buffer.dtype == x.total.dtype
            own = parts.stores[x].buffer
            emit.view(own, select(parts.count > 1, address_of(own), address_of(x.store.buffer)))

    def rise(self, row: Node, found: Mapping[Node, Node]) -> None:
        """Take a row's highest scores in this thread, and correct its sums if a peak has risen."""
        emit, old = self._emit, {total: own[row] for total, own in self.narrow.items()}
        peaks = {p: maximum(over_lanes(emit, p.op, top, QUAD), old[p]) for p, top in found.items()}
        with emit.when(either(apply("ne", peaks[peak], old[peak]) for peak in peaks)):
            ones = {x.total: const(1, running_type(self._p, x.total)) for x in self._owed}
            before, after = ({peak: finite(own[peak]) for peak in peaks} for own in (old, peaks))
            new = self._p.c.online.corrected(old | ones, before, after) | peaks
            for x, owed in self._owed.items():
                owed[row] = new.pop(x.total)
                self.wide[x].scale(row, owed[row])
            for total, value in new.items():
                self.narrow[total][row] = value

    @contextmanager
    def at_hand(self, consumer: Consumer, pairs: BlockPairs, chunk: Node) -> Iterator[Span]:
        """Have a chunk of a consumer's sums in registers, for a tile's terms. Yield its columns."""
        columns = self._columns(consumer, chunk)
        self._recall(consumer, pairs, columns)
        yield columns
        with (
            self._emit.when(self._in_memory(consumer)),
            self._elements(consumer, pairs, columns) as at,
        ):
            self._parts.write(self._emit, consumer, self._part, self.wide[consumer][at])

    def end_tile(self) -> None:
        self._fresh.set(~TRUE)
        for owed in self._owed.values():
            owed.fill(1)

    def chunks(self, consumer: Consumer) -> Node:
        return small(self._b.chunks(self._p.wide[consumer]))

    def finish(self, pairs: BlockPairs) -> Node:
        """Write all the values. Return the test that a unit may have spoilt one."""
        emit, p, whole = self._emit, self._p, on_host(self._parts.count.equals(1))
        spoilt = Variable(emit, ~TRUE)
        with pairs.each_row() as row:
            for total, own in self.narrow.items():
                own[row] = over_lanes(emit, total.op, own[row], QUAD)
            values = {total: own[row] for total, own in self.narrow.items()}
            with emit.when((LANE % QUAD).equals(0) & (pairs.offset(row) < pairs.rows.count)):
                with emit.when(whole):
                    _store(emit, p, p.narrow, values)
                with emit.when(~whole):
                    for x in p.narrow:
                        self._parts.write(emit, x, self._part, values[x.total])
        for x, sums in self.wide.items():
            with emit.rolled(self.chunks(x)) as chunk:
                self._recall(x, pairs, columns := self._columns(x, chunk))
                if p.wide[x].may_spoil:
                    spoilt.set(spoilt.get() | sums.any_not_finite())
                with self._elements(x, pairs, columns) as at:
                    values = {total: own[at[0]] for total, own in self.narrow.items()}
                    values[x.total] = sums[at]
                    value = select(whole, p.c.finished(x.total, values), values[x.total])
                    self._parts.write(emit, x, self._part, value)
        return spoilt.get()

    def _in_memory(self, consumer: Consumer) -> Node:
        return self._b.chunks(self._p.wide[consumer]) > 1

    def _columns(self, consumer: Consumer, chunk: Node) -> Span:
        product = self._p.wide[consumer]
        return Run.of([product.along]).span(chunk, product.chunk)

    def _recall(self, consumer: Consumer, pairs: BlockPairs, columns: Span) -> None:
        emit, sums, owed = self._emit, self.wide[consumer], self._owed.get(consumer)
        with emit.when(self._in_memory(consumer)):
            sums.reset()
            with emit.when(~self._fresh.get()), self._elements(consumer, pairs, columns) as at:
                sums[at] = self._parts.read(consumer, self._part)
            if owed:
                with emit.unrolled(sums.rows) as row:
                    sums.scale(row, owed[row])

    @contextmanager
    def _elements(
        self, consumer: Consumer, pairs: BlockPairs, columns: Span
    ) -> Iterator[tuple[Node, Node]]:
        """Repeat the body for those of the thread's sums of a chunk that have a place in memory."""
        emit, sums = self._emit, self.wide[consumer]
        assert consumer.store
        with (
            emit.when(emit.is_given(consumer.store.buffer)),
            emit.unrolled(sums.rows) as row,
            emit.when(pairs.offset(row) < pairs.rows.count),
        ):
            emit.forget(*self._p.c.pairs.batch)
            pairs.rows.enter(emit, pairs.offset(row))
            with emit.unrolled(sums.slots) as slot, emit.when(column_of(slot) < columns.count):
                columns.enter(emit, column_of(slot))
                yield row, slot
