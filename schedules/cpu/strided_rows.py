"""A class axis that is not last: neighbouring rows are adjacent, so each lane takes a row."""

from collections.abc import Mapping
from dataclasses import replace

from tvmops.ir.graph import TRUE, Node, const, maximum
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.sweep import Sweep, vectors_of_task
from tvmops.schedules.rows import as_rows

LANES = 16  # One cache line of float32: the rows' columns may be far apart and evict each other.
VECTORS_AHEAD = 4
MOST_SAVED = 1024  # Columns. This bounds the scratch memory.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None or rows.inner is const(1):
        return None
    inner, save = rows.inner, knobs.get("save", 0)
    lanes = (
        knobs["vectors"] * machine.lanes if "vectors" in knobs else min(LANES, 2 * machine.lanes)
    )
    per_run, ahead = maximum(inner // lanes, 1), knobs.get("ahead", VECTORS_AHEAD) * lanes

    def fetch_next(emit: CpuEmitter, _: Span) -> None:
        places = [(s.data, s.args) for s in rows.streams]
        places += [(s.buffer, s.axes) for s in rows.element_stores]
        for buffer, at in places if ahead else ():
            emit.prefetch(buffer, at, const(ahead), lanes)

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.assume_adjacent_rows()
        with vectors_of_task(emit, rows.row, number % per_run, inner, lanes) as span:
            emit.enter(replace(span, start=number // per_run * inner + span.start))
            RowBody(Sweep(), FUNCTIONS if save else (), fetch_next).emit(emit, rows)

    tasks = rows.row.extent // maximum(inner, 1) * per_run
    fits = rows.column.extent <= MOST_SAVED if save else TRUE
    return Schedule((inner >= lanes) & fits, [Step(tasks, rows.elements, task)])
