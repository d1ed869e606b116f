"""Narrow rows: each lane takes a row, so that no vector is part empty or needs folding."""

from collections.abc import Mapping

from tvmops.ir.graph import Node
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, vectors_of_task
from tvmops.schedules.rows import as_rows, reduction_groups

# Past these, gathering a column costs more than the wide rule's folding. The first holds where that
# rule would also call a function such as `log` on one number for each row.
MOST_COLUMNS, MOST_PLAIN_COLUMNS = 96, 47
LONGEST_PLAIN_SUM = 128  # This rule does not compensate its sums.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    count, columns = rows.row.extent, rows.column.extent
    lanes = machine.lanes * knobs.get("vectors", 1)
    # A column is gathered one element at a time, so loads are saved too.
    saved = {*["load"] * knobs.get("save_loads", 1), *(FUNCTIONS if knobs.get("save", 1) else ())}

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.assume_flat_rows()
        with vectors_of_task(emit, rows.row, number, count, lanes) as span:
            emit.enter(span)
            RowBody(Sweep(short=True), saved).emit(emit, rows)

    condition = rows.inner.equals(1) & (columns <= LONGEST_PLAIN_SUM) & (count >= lanes)
    dear = any(node.op in FUNCTIONS and node.axes == {rows.row} for node in rows.nodes)
    most = MOST_COLUMNS if dear else MOST_PLAIN_COLUMNS
    most = most if reduction_groups(rows.nodes) else machine.lanes - 1
    return Schedule(condition, [Step(count // lanes, rows.elements * 2, task)], columns <= most)
