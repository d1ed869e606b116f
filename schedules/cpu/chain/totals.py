"""The running values of a chain's reductions along the inner axis, for one block of rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvmops.ir.graph import Node, apply, cast, ceil_div, const, identity, maximum
from tvmops.ir.operations import MONOIDS
from tvmops.passes.online import finite
from tvmops.schedules.chain import Chain, Consumer
from tvmops.schedules.cpu.emitter import THREADS, CpuEmitter, planned
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import Box, Matrix, panel, rounded_up


@dataclass(frozen=True)
class Totals:
    """A consumer with a width has a row for each outer point. Any other has one row of them all.

    `factors` are what the former's rows are still to be multiplied by, after a peak has risen.
    """

    chain: Chain
    lanes: int
    matrices: Mapping[Consumer, Matrix]
    factors: Mapping[Consumer, Matrix]

    def of(self, owner: Node) -> "Totals":
        moved = {
            c: replace(m, start=owner * planned(m.buffer.shape[1]))
            for c, m in self.matrices.items()
        }
        return replace(self, matrices=moved)

    def read(self, emit: CpuEmitter, at: Node, lanes: int) -> dict[Node, Node]:
        """Return the values of those with no width."""
        narrow = ((c, m) for c, m in self.matrices.items() if c.width is None)
        return {c.total: emit.read(m.buffer, m.at(0, at), lanes) for c, m in narrow}

    def write(self, emit: CpuEmitter, at: Node, values: Mapping[Node, Node]) -> None:
        for consumer, matrix in self.matrices.items():
            if consumer.total in values:
                emit.fill(matrix.buffer, matrix.at(0, at), values[consumer.total], self.lanes)

    def rise(self, emit: CpuEmitter, at: Node, peaks: Mapping[Node, Node]) -> None:
        """Correct a vector of rows for higher peaks. `rescale` must follow."""
        values = self.read(emit, at, self.lanes)
        values |= {c.total: const(1, m.buffer.dtype) for c, m in self.factors.items()}
        old, new = ({p: finite(given[p]) for p in peaks} for given in (values, peaks))
        values = self.chain.online.corrected(values, old, new)
        for consumer, matrix in self.factors.items():
            emit.fill(matrix.buffer, matrix.at(0, at), values.pop(consumer.total), self.lanes)
        self.write(emit, at, {**values, **peaks})

    def rescale(self, emit: CpuEmitter, first: Node, count: Node) -> None:
        for consumer, factors in self.factors.items():
            assert consumer.width is not None
            sums = self.matrices[consumer]
            with emit.loop(count) as row:
                factor = emit.read(factors.buffer, factors.at(0, first + row))
                with (
                    emit.when(~factor.equals(1)),
                    emit.loop(ceil_div(consumer.width.extent, self.lanes)) as vector,
                ):
                    at = sums.at(first + row, vector * self.lanes)
                    emit.fill(
                        sums.buffer, at, emit.read(sums.buffer, at, self.lanes) * factor, self.lanes
                    )

    @contextmanager
    def _vectors(
        self, emit: CpuEmitter, consumer: Consumer, count: Node
    ) -> Iterator[tuple[Node, Node]]:
        rows, columns = (
            (const(1), count) if consumer.width is None else (count, consumer.width.extent)
        )
        with emit.loop(rows) as row, emit.loop(ceil_div(columns, self.lanes)) as vector:
            yield row, vector * self.lanes

    def reset(self, emit: CpuEmitter, count: Node, to: "Totals | None" = None) -> None:
        """Start `count` rows again, from no terms or from other totals."""
        for consumer, own in self.matrices.items():
            with self._vectors(emit, consumer, count) as at:
                other = to and to.matrices[consumer]
                value = (
                    emit.read(other.buffer, other.at(*at), self.lanes)
                    if other
                    else identity(consumer.total)
                )
                emit.fill(own.buffer, own.at(*at), value, self.lanes)

    def merge(self, emit: CpuEmitter, more: "Totals", count: Node) -> None:
        if self.chain.peaks:
            with emit.loop(ceil_div(count, self.lanes)) as vector:
                first = vector * self.lanes
                x, y = (totals.read(emit, first, self.lanes) for totals in (self, more))
                for totals in self, more:
                    totals.rise(emit, first, {p: maximum(x[p], y[p]) for p in self.chain.peaks})
            for totals in self, more:
                totals.rescale(emit, const(0), count)
        for consumer, own in self.matrices.items():
            with self._vectors(emit, consumer, count) as at:
                a, b = (
                    emit.read(m.buffer, m.at(*at), self.lanes)
                    for m in (own, more.matrices[consumer])
                )
                both = apply(MONOIDS[consumer.total.op].combine, a, cast(b, a.dtype))
                emit.fill(own.buffer, own.at(*at), both, self.lanes)

    def store(self, emit: CpuEmitter, rows: Box) -> None:
        def write(consumer: Consumer, values: Mapping[Node, Node]) -> None:
            value = self.chain.finished(consumer.total, values)
            emit.store(consumer.written(cast(value, consumer.total.dtype)))

        stored = [consumer for consumer in self.matrices if consumer.store]
        if narrow := [consumer for consumer in stored if consumer.width is None]:
            with rows.vectors(emit, self.lanes) as at:
                values = self.read(emit, at, self.lanes)
                for consumer in narrow:
                    write(consumer, values)
        for consumer in stored:
            if consumer.width is not None:
                with rows.points(emit) as row:
                    values, sums = self.read(emit, row, 1), self.matrices[consumer]
                    with Box.of(consumer.width).vectors(emit, self.lanes) as at:
                        own = emit.read(sums.buffer, sums.at(row, at), self.lanes)
                        write(consumer, values | {consumer.total: own})


def totals(
    chain: Chain, lanes: int, rows: Node, owners: Node = THREADS, wide: bool = False
) -> Totals:
    """Return each thread's, until `of` names another owner. Sums are `wide` in float64."""
    matrices, factors = {}, {}
    for consumer in (c for c in chain.consumers if c.kept is chain.pairs.outer):
        total, width = consumer.total, consumer.width
        dtype = "float64" if wide and total.op == "sum" and "float" in total.dtype else total.dtype
        shape = (const(1), rows) if width is None else (rounded_up(rows, SIDE), width.extent)
        matrices[consumer] = panel("@totals", dtype, *shape, owners)
        if width is not None and total in chain.online.moved:
            factors[consumer] = panel("@factors", dtype, const(1), rows)
    return Totals(chain, lanes, matrices, factors)
