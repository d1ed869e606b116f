"""Shares a long axis among threads, in chunks whose size does not depend on the threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvmops.compiler.graph import (
    TRUE,
    Node,
    Operand,
    Store,
    axis,
    ceil_div,
    const,
    load,
    minimum,
    reduce,
    substitute,
    walk,
)
from tvmops.compiler.program import temporary
from tvmops.schedules.cpu.emitter import CpuEmitter, Span
from tvmops.schedules.cpu.schedule import Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import switches

CHUNK = 8192


@dataclass(frozen=True)
class Chunks:
    """The chunks of `along`, for each point of `row` if there is one."""

    row: Node | None
    along: Node
    how: Sweep
    size: int = CHUNK

    @property
    def _outer(self) -> tuple[Node, ...]:
        return () if self.row is None else (self.row,)

    @property
    def _rows(self) -> Node:
        return const(1) if self.row is None else self.row.extent

    @property
    def _chunk(self) -> Node:
        return axis(ceil_div(self.along.extent, self.size), (*self._outer, self.along))

    def each_chunk(
        self, body: Callable[[CpuEmitter, tuple[Node, Node]], None], depth: Operand = 1
    ) -> Step:
        """Return a step that emits `body` with each chunk's bounds. A point is `depth` elements."""
        count = self._chunk.extent

        def task(emit: CpuEmitter, number: Node) -> None:
            self._go_to(emit, number // count)
            emit.bind(self._chunk, number % count)
            begin = self._chunk * self.size
            body(emit, (begin, minimum(begin + self.size, self.along.extent)))

        return Step(self._rows * count, self._rows * self.along.extent * depth, task)

    def each_row(self, body: Callable[[CpuEmitter], None]) -> Step:
        def task(emit: CpuEmitter, number: Node) -> None:
            self._go_to(emit, number)
            body(emit)

        return Step(self._rows, self._rows * self._chunk.extent, task)

    def reduce(
        self, stores: Sequence[Store], guard: Node = TRUE, beside: Sequence[Store] = ()
    ) -> list[Step]:
        """Return steps that store reductions: first of each chunk, then of the chunks in order.

        The elements in `beside` are stored on the way.
        """
        reductions = [store.value for store in stores]
        parts = [temporary("parts", (*self._outer, self._chunk), r) for r in reductions]
        totals = [reduce(p.value.op, load(p.buffer, p.axes), self._chunk) for p in parts]

        def store_beside(emit: CpuEmitter, left: Sequence[Node], _: Span) -> None:
            for reduction in left:  # First, because a store may overwrite what they read.
                emit.value(reduction.args[0])
            for store in beside:
                emit.value(store.value)
            emit.store(*beside)

        def reduce_chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
            for setting, known in switches(walk(reductions), self.along):
                with emit.when(guard & setting):
                    here = [replace(part, value=substitute(part.value, known)) for part in parts]
                    left = [node for node in walk(part.value for part in here) if node.is_reduction]
                    sweep(
                        emit, self.along, self.how, left, partial(store_beside, emit, left), bounds
                    )
                    emit.store(*here)

        def combine(emit: CpuEmitter) -> None:
            with emit.when(guard):
                sweep(emit, self._chunk, Sweep(), totals)
                for store, total in zip(stores, totals, strict=True):
                    emit.store(Store(store.buffer, store.axes, total))

        return [self.each_chunk(reduce_chunk), self.each_row(combine)]

    def _go_to(self, emit: CpuEmitter, row: Node) -> None:
        if self.row is not None:
            emit.assume_flat_rows()
            emit.bind(self.row, row)
