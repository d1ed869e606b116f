"""Top-k, with a thread for each row."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, const, times
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import CudaEmitter
from tvmops.schedules.cuda.schedule import Launch, each_point
from tvmops.schedules.largest import Heap


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    rows = nest.stores[0].axes[:-1]
    heap, owner = Heap.of(nest, times(own.extent for own in rows)), const(0)
    for own in rows:
        owner = owner * own.extent + own

    def row(emit: CudaEmitter) -> None:
        with emit.when(heap.k > 0):
            heap.begin(emit, owner)
            heap.offer(emit, owner, heap.k, heap.along.extent - heap.k)
            heap.finish(emit, owner)

    return Schedule(TRUE, [each_point(rows, row)])
