"""Shares a long axis among threads, in chunks whose size does not depend on the threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvmops.ir.graph import TRUE, Node, Operand, ceil_div, load, reduce, substitute, walk
from tvmops.ir.nest import Store
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.schedule import Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.pieces import Pieces
from tvmops.schedules.rows import switches

CHUNK = 8192


@dataclass(frozen=True)
class Chunks:
    """The chunks of the last of `axes`, for each point of the row axis if there is one."""

    axes: tuple[Node, ...]
    how: Sweep
    size: int = CHUNK

    @property
    def _pieces(self) -> Pieces:
        return Pieces(self.axes, self.size, ceil_div(self.axes[-1].extent, self.size))

    def each_chunk(
        self, body: Callable[[CpuEmitter, tuple[Node, Node]], None], depth: Operand = 1
    ) -> Step:
        """Return a step that emits `body` with each chunk's bounds. A point is `depth` elements."""
        pieces = self._pieces
        elements = pieces.rows * self.axes[-1].extent * depth
        return Step(pieces.tasks, elements, lambda emit, task: body(emit, pieces.enter(emit, task)))

    def each_row(self, body: Callable[[CpuEmitter], None]) -> Step:
        def task(emit: CpuEmitter, number: Node) -> None:
            self._pieces.enter_row(emit, number)
            body(emit)

        return Step(self._pieces.rows, self._pieces.tasks, task)

    def reduce(
        self, stores: Sequence[Store], guard: Node = TRUE, beside: Sequence[Store] = ()
    ) -> list[Step]:
        """Return steps that store reductions: first of each chunk, then of the chunks in order.

        The elements in `beside` are stored on the way.
        """
        reductions = [store.value for store in stores]
        along, chunk = self.axes[-1], self._pieces.piece
        parts = [self._pieces.part(reduction) for reduction in reductions]
        totals = [reduce(p.value.op, load(p.buffer, p.axes), chunk) for p in parts]

        def reduce_chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
            for setting, known in switches(walk(reductions), along):
                with emit.when(guard & setting):
                    here = [replace(part, value=substitute(part.value, known)) for part in parts]
                    left = [node for node in walk(part.value for part in here) if node.is_reduction]
                    sweep(emit, along, self.how, left, bounds=bounds, stores=beside)
                    emit.store(*here)

        def combine(emit: CpuEmitter) -> None:
            with emit.when(guard):
                sweep(emit, chunk, Sweep(), totals)
                for store, total in zip(stores, totals, strict=True):
                    emit.store(Store(store.buffer, store.axes, total))

        return [self.each_chunk(reduce_chunk), self.each_row(combine)]
