"""A contraction as a batch of matrix products, with what all of its methods need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    cast,
    ceil_div,
    const,
    load,
    maximum,
    minimum,
    select,
)
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Store
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.contraction import Contraction
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter, Registers, on_host, small
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.tiles.factoring import Factored, factored
from tvmops.schedules.cuda.tiles.fragments import mend
from tvmops.schedules.cuda.tiles.panels import PanelSource
from tvmops.schedules.cuda.tiles.spans import Run
from tvmops.schedules.emitter import Variable
from tvmops.schedules.taps import find_taps

_THREADS = const(128)


@dataclass(frozen=True)
class Problem:
    """A term with no two sides is all `right`, beside a single row of ones."""

    c: Contraction
    f: Factored
    left: PanelSource
    right: PanelSource

    @staticmethod
    def of(c: Contraction) -> "Problem":
        rows, columns = c.rows, c.columns
        if c.left and rows[-1] in c.stores[-1].axes[-1].axes:  # Results are written along a row.
            rows, columns = columns, rows
        one = const(1, c.term.dtype)
        f = (
            factored(c.term, rows, columns, c.summed)
            if c.left
            else Factored(one, c.term, TRUE, one, TRUE)
        )
        down, across, terms = (Run.of(axes, c.limits) for axes in (rows, columns, c.summed))
        return Problem(c, f, PanelSource(f.left, down, terms), PanelSource(f.right, across, terms))

    @property
    def terms(self) -> Run:
        return self.left.terms

    @property
    def batches(self) -> Node:
        return Run.of(self.c.batch).most

    @property
    def shape(self) -> tuple[Node, Node, Node]:
        return self.batches, self.left.points.most, self.right.points.most

    def enter(self, emit: CudaEmitter, point: Node) -> None:
        """Go to a point of the batch."""
        emit.bind_point(self.c.batch, point)
        for taps in self.c.taps:
            find_taps(emit, taps)

    def share(self, part: Node, parts: Node, depth: int) -> tuple[Node, Node]:
        """Return the first of a part's spans of `depth` terms, and their count."""
        each = small(on_host(ceil_div(self.terms.most, maximum(parts, 1) * depth)))
        first = small(part) * each
        return first, maximum(minimum(small(ceil_div(self.terms.size, depth)) - first, each), 0)

    def mend(
        self,
        emit: CudaEmitter,
        sums: Registers,
        enter: Callable[[Node], None],
        share: tuple[Node, Node],
        depth: int,
    ) -> None:
        start, count = (cast(spans, INDEX) * depth for spans in share)
        mend(
            emit,
            sums,
            enter,
            self.f.term,
            (self.terms, start, minimum(self.terms.size - start, count)),
        )

    def stores(self, emit: CudaEmitter, total: Node) -> tuple[Store, ...]:
        """Return the epilogue, given the sum at the current point."""
        emit.bind(self.c.total, self.f.finished(total))
        return self.c.stores


@dataclass(frozen=True)
class Parts:
    """The sums of each part of a long sum, which a last launch adds in order."""

    problem: Problem
    count: Node
    buffer: Buffer

    @staticmethod
    def of(problem: Problem, count: Node, stored: Node) -> "Parts":
        shape = select(stored, count, 0), *problem.shape
        buffer = Buffer("@parts", problem.c.total.dtype, shape, temporary=True, scratch=True)
        return Parts(problem, count, buffer)

    def write(self, emit: CudaEmitter, indices: tuple[Node, ...], value: Node) -> None:
        emit.store(Store(self.buffer, indices, value))

    @contextmanager
    def _results(self, emit: CudaEmitter, number: Node) -> Iterator[list[Node]]:
        p = self.problem
        point, *places = indices = unravelled(number, p.shape)
        with emit.when(point < p.batches):
            p.enter(emit, point)
            runs = list(zip((p.left.points, p.right.points), places, strict=True))
            with emit.when((places[0] < runs[0][0].size) & (places[1] < runs[1][0].size)):
                for run, place in runs:
                    run.enter(emit, run.indices(place))
                yield indices

    def launch(self) -> Launch:
        def task(emit: CudaEmitter, number: Node) -> None:
            with self._results(emit, number * _THREADS + THREAD) as indices:
                total = Variable(emit, const(0, "float64"))
                with emit.loop(on_host(self.count)) as part:
                    total.set(total.get() + load(self.buffer, (part, *indices), "float64"))
                emit.store(*self.problem.stores(emit, cast(total.get(), self.buffer.dtype)))

        batches, rows, columns = self.problem.shape
        tasks = select(self.buffer.shape[0] > 0, ceil_div(batches * rows * columns, _THREADS), 0)
        return Launch(tasks, _THREADS, task)
