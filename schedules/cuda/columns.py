"""A reduction down each column, such as a parameter's gradient: the sum over the rows.

The rows are dealt to parts in turn, so that neighbouring threads read neighbouring elements at any
width. A second launch adds each column's parts in order, with no atomics.
"""

from collections.abc import Callable, Mapping

from tvmops.ir.graph import TRUE, Node, apply, axis, ceil_div, const, load, maximum, minimum
from tvmops.ir.nest import Nest, temporary
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter, on_host
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.thread_group import ALONE, ThreadGroup
from tvmops.schedules.online import Group

THREADS = const(256)
ENOUGH_THREADS = 1 << 18  # To fill a large chip.
TILE = 8  # The rows that a thread has in flight at once.


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    row, (column,), group = nest.values[0].args[1], nest.stores[0].axes, Group(nest.values)
    rows, columns = row.extent, column.extent
    count = maximum(minimum(ENOUGH_THREADS // maximum(columns, 1), rows // (2 * TILE)), 1)
    part = axis(count, (row, column))
    parts = {r: temporary("parts", (part, column), r) for r in group.reductions}

    def reduce_part(emit: CudaEmitter, number: Node) -> None:
        point, step = number * THREADS + THREAD, on_host(count)
        with emit.when(point < step * columns):
            emit.bind(part, point // columns)
            emit.bind(column, point % columns)
            fold = Fold(emit, group, many=True)
            with emit.stride(part, rows, step * TILE) as (_, first):

                def each(body: Callable[[], None]) -> None:
                    with (
                        emit.loop(TILE, "row", unrolled=True) as i,
                        emit.when(first + i * step < rows),
                    ):
                        emit.bind(row, first + i * step)
                        body()

                fold.take(each)
            emit.bind_all(fold.finish(ALONE))
            emit.store(*parts.values())

    size = apply("power_of_two", minimum(count, THREADS))
    team = ThreadGroup(size, THREADS // size)

    def combine(emit: CudaEmitter, number: Node) -> None:
        own = number * on_host(team.per_block) + team.number
        emit.bind(column, minimum(own, columns - 1))  # Every thread must come to each barrier.
        fold = Fold(emit, group, many=True)
        with emit.stride(team.lane, on_host(count), on_host(size)) as (_, point):
            emit.bind(part, point)
            fold.take_partial({r: load(store.buffer, store.axes) for r, store in parts.items()})
        emit.bind_all(fold.finish(team))
        with emit.when((own < columns) & team.lane.equals(0)):
            emit.store(*nest.stores)

    launches = [
        Launch(ceil_div(count * columns, THREADS), THREADS, reduce_part),
        Launch(ceil_div(columns, team.per_block), THREADS, combine),
    ]
    return Schedule(TRUE, launches)
