"""Any nest at all, with a thread for each point of the outermost loop, or of a product's result."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvmops.ir.graph import TRUE, Node, ceil_div, const, times
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.schedules import scalar
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.thread_group import ALONE
from tvmops.schedules.online import Group

THREADS = const(128)


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    outer = nest.stores[-1].axes if nest.kind == "product" else nest.stores[0].axes[:1]
    count = times(axis.extent for axis in outer)

    def task(emit: CudaEmitter, number: Node) -> None:
        point = number * THREADS + THREAD
        with emit.when(point < count):
            emit.bind_all(
                dict(zip(outer, unravelled(point, [a.extent for a in outer]), strict=True))
            )
            scalar.compute(emit, partial(_loop, emit), outer, nest.stores)

    return Schedule(TRUE, [Launch(ceil_div(count, THREADS), THREADS, task)])


def _loop(
    emit: CudaEmitter, along: Node, reductions: Sequence[Node], visit: Callable[[], None]
) -> None:
    fold = Fold(emit, Group(reductions), many=True)
    with emit.loop(along.extent) as point:
        emit.bind(along, point)
        visit()
        fold.take(lambda update: update())
    emit.bind_all(fold.finish(ALONE))
