"""Shares a long axis among blocks. Their partial results are added in order, with no atomics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import TRUE, Node, ceil_div, const, load, maximum
from tvmops.ir.nest import Store
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.row_tile import AccessPlan, RowTile
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.online import Group
from tvmops.schedules.pieces import Pieces

SEGMENT = 16384
THREADS = 256


@dataclass(frozen=True)
class Segments:
    """The segments of the last of the access's axes, for each point of the row axis if any."""

    access: AccessPlan
    size: int = SEGMENT
    threads: int = THREADS

    @staticmethod
    def tuned(
        axes: tuple[Node, ...], stores: Sequence[Store], knobs: Mapping[str, int]
    ) -> "Segments":
        access = AccessPlan(axes, stores, tile_bytes=knobs.get("tile_bytes"))
        return Segments(access, knobs.get("segment", SEGMENT), knobs.get("block", THREADS))

    @property
    def _block(self) -> ThreadGroup:
        return ThreadGroup(const(self.threads), const(1))

    @property
    def _pieces(self) -> Pieces:
        axes = self.access.axes
        return Pieces(axes, self.size, maximum(ceil_div(axes[-1].extent, self.size), 1))

    def each_segment(self, body: Callable[[CudaEmitter, RowTile], None]) -> Launch:
        def task(emit: CudaEmitter, number: Node) -> None:
            bounds = self._pieces.enter(emit, number)
            body(emit, RowTile(emit, self.access, bounds, self._block))

        return Launch(self._pieces.tasks, self._block.size, task)

    def reduce(
        self, group: Group, finish: Callable[[CudaEmitter], None], needed: Node = TRUE
    ) -> list[Launch]:
        """Return launches that reduce, and then emit `finish` in one thread for each row."""
        pieces = self._pieces
        parts = {r: pieces.part(r) for r in group.reductions}

        def conclude(emit: CudaEmitter, values: dict[Node, Node], then: Callable[[], None]) -> None:
            with emit.when(THREAD.equals(0)):
                emit.bind_all(values)
                then()

        def reduce_segment(emit: CudaEmitter, stretch: RowTile) -> None:
            fold = Fold(emit, group)
            stretch.reduce(fold, needed)
            conclude(
                emit, fold.finish(self._block, whole_row=False), lambda: emit.store(*parts.values())
            )

        def combine(emit: CudaEmitter, number: Node) -> None:
            pieces.enter_row(emit, number)
            fold = Fold(emit, group, many=True)
            with emit.stride(THREAD, pieces.count, self._block.size) as (_, segment):
                emit.bind(pieces.piece, segment)
                fold.take_partial({r: load(part.buffer, part.axes) for r, part in parts.items()})
            conclude(emit, fold.finish(self._block), lambda: finish(emit))

        return [self.each_segment(reduce_segment), Launch(pieces.rows, self._block.size, combine)]

    def store(self, cases: Sequence[tuple[Node, Sequence[Store]]]) -> Launch:
        """Return a launch that writes elements: those of the case whose condition holds."""

        def write(emit: CudaEmitter, stretch: RowTile) -> None:
            for condition, stores in cases:
                with emit.when(condition):
                    stretch.store(stores)

        return self.each_segment(write)
