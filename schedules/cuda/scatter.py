"""A scatter, with a thread for each point of the axes that it keeps."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, Node, ceil_div, const
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.scatter import Scatter, enter, points

THREADS = const(128)


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    scatter = Scatter.of(nest)
    count = points(scatter.apart)

    def task(emit: CudaEmitter, number: Node) -> None:
        with emit.when((point := number * THREADS + THREAD) < count):
            enter(emit, scatter.apart, point)
            scatter.each_term(emit, lambda: scatter.add(emit))

    return Schedule(TRUE, [Launch(ceil_div(count, THREADS), THREADS, task)])
