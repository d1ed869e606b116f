"""Stores with no reduction, along one axis. Totals over the same elements are taken on the way."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, Node, walk
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.chunks import CHUNK, Chunks
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, sweep


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    flat = all(len(store.axes) == 1 for store in nest.stores)
    if not flat or any(node.is_reduction for node in walk(nest.values)):
        return None
    machine = machine.tuned(knobs)
    (along,), how = nest.stores[0].axes, Sweep(machine.lanes, machine.unroll)
    chunks = Chunks((along,), how, knobs.get("chunk", CHUNK))
    if nest.across:
        return Schedule(TRUE, chunks.reduce(nest.across, beside=nest.stores), does_across=True)

    def chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
        sweep(emit, along, how, bounds=bounds, stores=nest.stores)

    return Schedule(TRUE, [chunks.each_chunk(chunk)])
