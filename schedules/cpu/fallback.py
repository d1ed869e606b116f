"""Any nest at all, in scalar loops, with threads sharing the outermost one."""

from collections.abc import Sequence
from functools import partial

from tvmops.compiler.graph import TRUE, Node, Store, const, maximum, walk
from tvmops.compiler.program import Nest
from tvmops.schedules.cpu.emitter import CpuEmitter, Span
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Schedule, Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import as_rows, reduction_groups


def schedule(nest: Nest, machine: Machine) -> Schedule:
    outer, rows = nest.stores[0].axes[:1], as_rows(nest)

    def task(emit: CpuEmitter, number: Node) -> None:
        for axis in outer:
            emit.bind(axis, number)
        if rows is None:
            _compute(emit, outer, nest.stores, ())
        else:
            RowBody(Sweep()).emit(emit, rows)

    elements = const(machine.lanes)  # A scalar is about as much work as a vector.
    stored = [axis for store in nest.stores for axis in store.axes]
    for axis in dict.fromkeys(stored + [node for node in walk(nest.values) if node.op == "axis"]):
        elements *= maximum(axis.extent, 1)
    return Schedule(TRUE, [Step(outer[0].extent if outer else const(1), elements, task)])


def _compute(
    emit: CpuEmitter,
    loops: tuple[Node, ...],
    stores: Sequence[Store],
    terms: Sequence[Node],
    _: Span | None = None,
) -> None:
    """Inside `loops`, emit the stores, and the reductions that they and `terms` need."""
    nodes = walk([*terms, *(store.value for store in stores)], emit)
    for group in reduction_groups(nodes):
        if ready := [node for node in group if node.axes == set(loops)]:
            along, bodies = ready[0].args[1], [node.args[0] for node in ready]
            sweep(emit, along, Sweep(), ready, partial(_compute, emit, (*loops, along), (), bodies))
    emit.store(*(store for store in stores if store.axes == loops))
    deeper = [store for store in stores if store.axes != loops]
    for along in dict.fromkeys(store.axes[len(loops)] for store in deeper):
        inside = [store for store in deeper if store.axes[len(loops)] is along]
        sweep(emit, along, Sweep(), (), partial(_compute, emit, (*loops, along), inside, ()))
