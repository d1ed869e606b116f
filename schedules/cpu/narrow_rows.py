"""Narrow rows: each lane takes a row, so that no vector is part empty or needs folding."""

from tvmops.compiler.graph import Node
from tvmops.compiler.nests import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, vectors_of_task
from tvmops.schedules.rows import as_rows, reduction_groups

# From here on, gathering a column costs more than the wide rule's folding.
MOST_COLUMNS = 96


def schedule(nest: Nest, machine: Machine) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    count = rows.row.extent

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.assume_flat_rows()
        with vectors_of_task(emit, rows.row, number, count, machine.lanes) as span:
            emit.enter(span)
            # A column is gathered one element at a time, so loads are saved too.
            RowBody(Sweep(short=True), {"load", *FUNCTIONS}).emit(emit, rows)

    most = MOST_COLUMNS if reduction_groups(rows.nodes) else machine.lanes - 1
    condition = rows.inner.equals(1) & (rows.column.extent <= most) & (count >= machine.lanes)
    return Schedule(condition, [Step(count // machine.lanes, rows.elements * 2, task)])
