"""Shares a long axis among blocks. Their partial results are added in order, with no atomics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvmops.compiler.graph import TRUE, Node, Store, axis, ceil_div, const, load, maximum, minimum
from tvmops.compiler.program import temporary
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.stretch import Stretch, Traffic
from tvmops.schedules.cuda.team import Team
from tvmops.schedules.online import Group

SEGMENT = 16384
THREADS = 256


@dataclass(frozen=True)
class Segments:
    """The segments of the last of the traffic's axes, for each point of the row axis if any."""

    traffic: Traffic
    size: int = SEGMENT
    threads: int = THREADS

    @staticmethod
    def tuned(
        axes: tuple[Node, ...], stores: Sequence[Store], knobs: Mapping[str, int]
    ) -> "Segments":
        traffic = Traffic(axes, stores, tile_bytes=knobs.get("tile_bytes"))
        return Segments(traffic, knobs.get("segment", SEGMENT), knobs.get("block", THREADS))

    @property
    def _block(self) -> Team:
        return Team(const(self.threads), const(1))

    @property
    def _outer(self) -> tuple[Node, ...]:
        return self.traffic.axes[:-1]

    @property
    def _rows(self) -> Node:
        return self._outer[0].extent if self._outer else const(1)

    @property
    def _segment(self) -> Node:
        count = maximum(ceil_div(self.traffic.axes[-1].extent, self.size), 1)
        return axis(count, self.traffic.axes)

    def each_segment(self, body: Callable[[CudaEmitter, Stretch], None]) -> Launch:
        count, extent = self._segment.extent, self.traffic.axes[-1].extent

        def task(emit: CudaEmitter, number: Node) -> None:
            self._go_to(emit, number // count)
            emit.bind(self._segment, number % count)
            begin = self._segment * self.size
            body(
                emit,
                Stretch(
                    emit, self.traffic, (begin, minimum(begin + self.size, extent)), self._block
                ),
            )

        return Launch(self._rows * count, self._block.size, task)

    def reduce(
        self, group: Group, finish: Callable[[CudaEmitter], None], needed: Node = TRUE
    ) -> list[Launch]:
        """Return launches that reduce, and then emit `finish` in one thread for each row."""
        parts = {r: temporary("parts", (*self._outer, self._segment), r) for r in group.reductions}
        count = self._segment.extent

        def conclude(emit: CudaEmitter, values: dict[Node, Node], then: Callable[[], None]) -> None:
            with emit.when(THREAD.equals(0)):
                for reduction, value in values.items():
                    emit.bind(reduction, value)
                then()

        def reduce_segment(emit: CudaEmitter, stretch: Stretch) -> None:
            fold = Fold(emit, group)
            stretch.reduce(fold, needed)
            conclude(
                emit, fold.finish(self._block, whole_row=False), lambda: emit.store(*parts.values())
            )

        def combine(emit: CudaEmitter, number: Node) -> None:
            self._go_to(emit, number)
            fold = Fold(emit, group, many=True)
            with emit.stride(THREAD, count, self._block.size) as (_, segment):
                emit.bind(self._segment, segment)
                fold.take_partial({r: load(part.buffer, part.axes) for r, part in parts.items()})
            conclude(emit, fold.finish(self._block), lambda: finish(emit))

        return [self.each_segment(reduce_segment), Launch(self._rows, self._block.size, combine)]

    def store(self, cases: Sequence[tuple[Node, Sequence[Store]]]) -> Launch:
        """Return a launch that writes elements: those of the case whose condition holds."""

        def write(emit: CudaEmitter, stretch: Stretch) -> None:
            for condition, stores in cases:
                with emit.when(condition):
                    stretch.store(stores)

        return self.each_segment(write)

    def _go_to(self, emit: CudaEmitter, row: Node) -> None:
        for outer in self._outer:
            emit.assume_flat_rows()
            emit.bind(outer, row)
