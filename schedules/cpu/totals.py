"""Reductions to one number, such as the sum of a loss's rows."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.chunks import Chunks
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    first = nest.stores[0]
    chunks = Chunks(first.value.args[1:], Sweep(machine.lanes))
    return Schedule(TRUE, chunks.reduce(nest.stores))
