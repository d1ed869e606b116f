"""Wide rows: a thread takes whole rows, with vectors along each, and reads memory once."""

from tvmops.compiler.graph import Node, const
from tvmops.compiler.program import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter, Span
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep
from tvmops.schedules.rows import as_rows


def schedule(nest: Nest, machine: Machine) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None:
        return None

    def fetch_next(emit: CpuEmitter, span: Span) -> None:
        for stream in rows.streams:
            emit.prefetch(stream.data, stream.args, rows.column.extent, span.lanes)
        for store in rows.element_stores:
            emit.prefetch(store.buffer, store.axes, const(0), span.lanes)

    def task(emit: CpuEmitter, row: Node) -> None:
        emit.assume_flat_rows()
        emit.bind(rows.row, row)
        along = Sweep(machine.lanes, machine.unroll, overlap=True)
        RowBody(along, FUNCTIONS, fetch_next).emit(emit, rows)

    condition = rows.inner.equals(1) & (rows.column.extent >= machine.lanes)
    return Schedule(condition, [Step(rows.row.extent, rows.elements, task)])
