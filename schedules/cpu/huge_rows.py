"""A few huge rows: threads share each row, one pass at a time, and keep nothing of its size."""

from collections.abc import Mapping

from tvmops.ir.graph import Node, load
from tvmops.ir.nest import Nest, Store
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.chunks import CHUNK, Chunks
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import Rows, as_rows, passes, reduction_groups

FEW_ROWS = 16  # Fewer whole rows than this would leave cores idle.
LONG_ROW = 1 << 16  # A shorter row is done before the threads have met between its passes.
LONGEST_WHOLE_ROW = 1 << 18  # This bounds the wide rule's scratch memory, a row for each thread.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    how = Sweep(machine.lanes, machine.tuned(knobs).unroll)
    chunks = Chunks((rows.row, rows.column), how, knobs.get("chunk", CHUNK))
    (needed, live), *others = rows.cases()
    # Single elements are read before any thread writes a result over them.
    gathers, live = live.set_aside(live.gathers)
    steps = [chunks.each_row(lambda emit: emit.store_cases([(needed, gathers)]))] if gathers else []
    while groups := reduction_groups(live.nodes):
        parked = _parked_in_result(live) if len(groups) == 1 and knobs.get("save", 1) else []
        stores, live = live.set_aside(groups[0])
        steps += chunks.reduce(stores, needed, parked)
        live = live.replacing({store.value: load(store.buffer, store.axes) for store in parked})
    cases = [(needed, live), *others]

    def finish_chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
        for condition, case in cases:
            with emit.when(condition):
                for node in case.row_values:
                    emit.value(node)
                sweep(emit, rows.column, how, bounds=bounds, stores=case.element_stores)

    row_stores = [(condition, case.row_stores) for condition, case in cases]
    steps.append(chunks.each_row(lambda emit: emit.store_cases(row_stores)))
    if rows.element_stores:
        steps.append(chunks.each_chunk(finish_chunk))
    columns = rows.column.extent
    huge = (columns > LONGEST_WHOLE_ROW) | ((columns >= LONG_ROW) & (rows.row.extent < FEW_ROWS))
    return Schedule(rows.inner.equals(1), steps, huge)


def _parked_in_result(rows: Rows) -> list[Store]:
    """Return a store that keeps a costly value in the result until the last pass, if safe."""
    last = passes(rows, FUNCTIONS)[-1]
    rereads = any(node.op == "load" and node.data.reusable for node in last.computes)
    if rereads or len(last.stores) != 1 or len(last.reuses) != 1:
        return []
    (result,), (value,) = last.stores, last.reuses
    return [Store(result.buffer, result.axes, value)] if result.buffer.dtype == value.dtype else []
