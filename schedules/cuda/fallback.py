"""Any nest at all, with a thread for each point of the outermost loop, or of a product's result."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvmops.ir.graph import TRUE, Node
from tvmops.ir.nest import Nest
from tvmops.schedules import scalar
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import CudaEmitter
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import Launch, each_point
from tvmops.schedules.cuda.thread_group import ALONE
from tvmops.schedules.online import Group


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    outer = nest.stores[-1].axes if nest.kind == "product" else nest.stores[0].axes[:1]
    launch = each_point(
        outer, lambda emit: scalar.compute(emit, partial(_loop, emit), outer, nest.stores)
    )
    return Schedule(TRUE, [launch])


def _loop(
    emit: CudaEmitter, along: Node, reductions: Sequence[Node], visit: Callable[[], None]
) -> None:
    fold = Fold(emit, Group(reductions), many=True)
    with emit.loop(along.extent) as point:
        emit.bind(along, point)
        visit()
        fold.take(lambda update: update())
    emit.bind_all(fold.finish(ALONE))
