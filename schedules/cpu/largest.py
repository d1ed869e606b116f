"""Top-k: a thread takes whole rows, and passes over each vector in which nothing beats the heap."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, Node, apply, ceil_div, const, minimum, select, times
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import THREAD, THREADS, CpuEmitter
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.emitter import Variable
from tvmops.schedules.largest import Heap


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    heap, lanes = Heap.of(nest, THREADS), machine.lanes
    rows, length = nest.stores[0].axes[:-1], heap.along.extent
    sizes = [own.extent for own in rows]

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_all(dict(zip(rows, unravelled(number, sizes), strict=True)))
        heap.begin(emit, THREAD)
        with emit.loop(ceil_div(length - heap.k, lanes), "vector") as turn:
            start = heap.k + turn * lanes
            count, least = minimum(length - start, lanes), heap.get(emit, THREAD, const(0))[0]
            found = Variable(emit, const(0))
            with emit.scope():
                emit.enter(span := Span(heap.along, start, lanes, count=count))
                found.set(select(apply("any", span.fresh() & ~(heap.term <= least)), count, 0))
            heap.offer(emit, THREAD, start, found.get())
        heap.finish(emit, THREAD)

    tasks = select(heap.k > 0, times(sizes), 0)
    return Schedule(TRUE, [Step(tasks, times(sizes) * (length + heap.k * 64), task)])
