"""Wide rows: a thread takes whole rows, with vectors along each, and reads memory once."""

from collections.abc import Mapping
from dataclasses import replace

from tvmops.ir.graph import Node, const
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.columns import Blocks
from tvmops.schedules.cpu.emitter import SECOND_LEVEL, CpuEmitter
from tvmops.schedules.cpu.huge_rows import LONGEST_WHOLE_ROW
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.row_body import RowBody
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.sweep import Sweep
from tvmops.schedules.memory import row_distance
from tvmops.schedules.rows import as_rows

LANES_WITH_SEVERAL_RESULTS = 32  # In a turn of the loop. With AVX-512, 64 take a tenth longer.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    rows = as_rows(nest)
    if rows is None:
        return None

    if len(rows.element_stores) > 1:
        unroll = max(LANES_WITH_SEVERAL_RESULTS // machine.lanes, 1)
        machine = replace(machine, unroll=min(machine.unroll, unroll))
    machine = machine.tuned(knobs)
    inputs = knobs.get("fetch_inputs", SECOND_LEVEL + 1)
    # Asking for two results ahead costs a tenth more time than it saves.
    results = knobs.get("fetch_results", SECOND_LEVEL + 1 if len(rows.element_stores) == 1 else 0)

    def fetch_next(emit: CpuEmitter, span: Span) -> None:
        for stream in rows.streams if inputs else ():
            emit.prefetch(
                stream.data, stream.args, row_distance(stream.data), span.lanes, inputs - 1
            )
        for store in rows.element_stores if results else ():
            emit.prefetch(store.buffer, store.axes, const(0), span.lanes, results - 1)

    saved = FUNCTIONS if knobs.get("save", 1) else ()
    body = RowBody(Sweep(machine.lanes, machine.unroll, overlap=True), saved, fetch_next)
    condition = rows.inner.equals(1) & (rows.column.extent >= machine.lanes)
    if saved:
        condition &= rows.column.extent <= LONGEST_WHOLE_ROW

    def one_row(emit: CpuEmitter, row: Node) -> None:
        emit.assume_flat_rows()
        emit.bind(rows.row, row)
        body.emit(emit, rows)

    if not nest.across:
        return Schedule(condition, [Step(rows.row.extent, rows.elements, one_row)])
    blocks = Blocks(nest.across, machine)

    def one_block(emit: CpuEmitter, block: Node) -> None:
        emit.assume_flat_rows()
        emit.bind(blocks.block, block)
        adding = replace(rows, stores=rows.stores + blocks.updates)
        blocks.each_row(emit, lambda: body.emit(emit, adding))

    steps = [Step(blocks.block.extent, rows.elements, one_block), blocks.combine()]
    return Schedule(condition, steps, does_across=True)
