"""Any nest at all, in scalar loops, with threads sharing the outermost one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvmops.ir.graph import TRUE, Node, const, maximum, walk
from tvmops.ir.nest import Nest
from tvmops.schedules import scalar
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import as_rows


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    outer, rows = nest.stores[0].axes[:1], as_rows(nest)

    def task(emit: CpuEmitter, number: Node) -> None:
        for axis in outer:
            emit.bind(axis, number)
        if rows is None:
            scalar.compute(emit, partial(_loop, emit), outer, nest.stores)
        else:
            RowBody(Sweep()).emit(emit, rows)

    elements = const(machine.lanes)  # A scalar is about as much work as a vector.
    stored = [axis for store in nest.stores for axis in store.axes]
    for axis in dict.fromkeys(stored + [node for node in walk(nest.values) if node.op == "axis"]):
        elements *= maximum(axis.extent, 1)
    return Schedule(TRUE, [Step(outer[0].extent if outer else const(1), elements, task)])


def _loop(
    emit: CpuEmitter, along: Node, reductions: Sequence[Node], visit: Callable[[], None]
) -> None:
    sweep(emit, along, Sweep(), reductions, lambda _: visit())
