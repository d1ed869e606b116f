"""A scatter: threads share the axes that it keeps, with vectors along the last if it keeps that."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, Node, ceil_div, minimum
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.memory import in_bounds
from tvmops.schedules.scatter import Scatter, enter, points

STRIP = 256  # Columns in a task.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    scatter = Scatter.of(nest)
    update, elements = scatter.update, points(nest.stores[0].axes)
    *leading, column = update.axes
    in_lanes = column in scatter.apart and all(column not in index.axes for index in leading)
    if not in_lanes or column.extent is not update.buffer.shape[-1]:

        def one_point(emit: CpuEmitter, number: Node) -> None:
            enter(emit, scatter.apart, number)
            scatter.each_term(emit, lambda: scatter.add(emit))

        return Schedule(TRUE, [Step(points(scatter.apart), elements * machine.lanes, one_point)])

    others = [axis for axis in scatter.apart if axis is not column]
    strips = ceil_div(column.extent, STRIP)

    def one_strip(emit: CpuEmitter, number: Node) -> None:
        enter(emit, others, number // strips)
        bounds = (begin := number % strips * STRIP), minimum(begin + STRIP, column.extent)

        def add_row() -> None:
            with emit.when(in_bounds(update.buffer, update.axes)):
                sweep(emit, column, Sweep(machine.lanes), bounds=bounds, stores=[update])

        scatter.each_term(emit, add_row)

    return Schedule(TRUE, [Step(points(others) * strips, elements, one_strip)])
