"""A few huge rows: threads share each row, one pass at a time, and keep nothing of its size."""

from functools import partial

from tvmops.compiler.graph import FALSE, TRUE, Node, Store, load
from tvmops.compiler.program import Nest, temporary
from tvmops.schedules.cpu.chunks import Chunks
from tvmops.schedules.cpu.emitter import CpuEmitter, Span
from tvmops.schedules.cpu.schedule import Machine, Schedule
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import Rows, as_rows, reduction_groups

FEW_ROWS = 16  # Fewer whole rows than this would leave cores idle.
LONG_ROW = 1 << 16  # A shorter row is done before the threads have met between its passes.
LONGEST_WHOLE_ROW = 1 << 18  # This bounds the wide rule's scratch memory, a row for each thread.


def schedule(nest: Nest, machine: Machine) -> Schedule | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    guard = rows.guard()
    needed = TRUE if guard is None else guard
    live = rows if guard is None else rows.replacing({guard: TRUE})
    how = Sweep(machine.lanes, machine.unroll)
    chunks, steps = Chunks(rows.row, rows.column, how), []
    while groups := reduction_groups(live.nodes):
        stores, live = _set_aside(live, groups[0])
        steps += chunks.reduce(stores, needed)
    # A row's own values are read before any thread writes its elements, perhaps over an input.
    gathers = [
        n for n in live.nodes if n.op == "load" and len(n.args) > 1 and rows.column not in n.axes
    ]
    kept, loaded = _set_aside(live, gathers)
    cases = [(needed, loaded, [*kept, *live.row_stores])]
    if guard is not None:
        dead = rows.replacing({guard: FALSE})
        cases.append((~guard, dead, dead.row_stores))

    def finish_row(emit: CpuEmitter) -> None:
        for when, _, stores in cases:
            with emit.when(when):
                emit.store(*stores)

    def finish_chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
        for when, case, _ in cases:
            with emit.when(when):
                sweep(emit, rows.column, how, visit=partial(_store, emit, case), bounds=bounds)

    steps.append(chunks.each_row(finish_row))
    if rows.element_stores:
        steps.append(chunks.each_chunk(finish_chunk))
    columns = rows.column.extent
    huge = (columns > LONGEST_WHOLE_ROW) | ((columns >= LONG_ROW) & (rows.row.extent < FEW_ROWS))
    return Schedule(rows.inner.equals(1) & huge, steps)


def _store(emit: CpuEmitter, rows: Rows, _: Span) -> None:
    emit.store(*rows.element_stores)


def _set_aside(rows: Rows, nodes: list[Node]) -> tuple[list[Store], Rows]:
    """Return stores of one value for each row, and the rows that load those values instead."""
    stores = [temporary("row_value", (rows.row,), node) for node in nodes]
    return stores, rows.replacing({s.value: load(s.buffer, s.axes) for s in stores})
