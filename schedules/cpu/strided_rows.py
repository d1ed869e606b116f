"""A class axis that is not last: neighbouring rows are adjacent, so each lane takes a row."""

from dataclasses import replace

from tvmops.compiler.graph import Node, const, maximum
from tvmops.compiler.nests import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter, Span
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, vectors_of_task
from tvmops.schedules.rows import as_rows

LANES = 16  # One cache line of float32: the rows' columns may be far apart and evict each other.
VECTORS_AHEAD = 4


def schedule(nest: Nest, machine: Machine) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None or rows.inner is const(1):
        return None
    inner, lanes = rows.inner, min(LANES, 2 * machine.lanes)
    per_run = maximum(inner // lanes, 1)

    def fetch_next(emit: CpuEmitter, _: Span) -> None:
        for stream in rows.streams:
            emit.prefetch(stream.data, stream.args, const(VECTORS_AHEAD * lanes), lanes)
        for store in rows.element_stores:
            emit.prefetch(store.buffer, store.axes, const(VECTORS_AHEAD * lanes), lanes)

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.assume_adjacent_rows()
        with vectors_of_task(emit, rows.row, number % per_run, inner, lanes) as span:
            emit.enter(replace(span, start=number // per_run * inner + span.start))
            RowBody(Sweep(), fetch_next=fetch_next).emit(emit, rows)

    tasks = rows.row.extent // maximum(inner, 1) * per_run
    return Schedule(inner >= lanes, [Step(tasks, rows.elements, task)])
