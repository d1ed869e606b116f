"""Huge rows: several blocks share each, with a launch for each pass over it."""

from collections.abc import Mapping
from functools import partial

from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import WARP, CudaEmitter
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.segments import Segments
from tvmops.schedules.online import groups
from tvmops.schedules.rows import as_rows

FEW_ROWS = 128  # With a block for each, fewer would leave some of a large chip idle.
LONG_ROW = 1 << 16
LONGEST_WHOLE_ROW = 1 << 18  # This bounds the terms that a thread adds in the compute type.


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch] | None:
    rows = as_rows(nest)
    if rows is None or not groups(rows.nodes):
        return None
    (needed, live), *others = rows.cases()
    segments = Segments.tuned((rows.row, rows.column), rows.stores, knobs)
    launches = []
    while passes := groups(live.nodes):
        last = len(passes) == 1
        stores = list(live.row_stores) if last else []
        # What the elements need of their row is read before any block writes over an input.
        kept, live = live.set_aside([*passes[0].reductions, *(live.gathers if last else ())])
        finish = [(needed, [*kept, *stores]), *((c, case.row_stores) for c, case in others if last)]
        launches += segments.reduce(
            passes[0], partial(CudaEmitter.store_cases, cases=finish), needed
        )
    if rows.element_stores:
        cases = [(needed, live), *others]
        launches.append(segments.store([(c, case.element_stores) for c, case in cases]))
    columns = rows.column.extent
    huge = (columns > LONGEST_WHOLE_ROW) | ((columns >= LONG_ROW) & (rows.row.extent < FEW_ROWS))
    return Schedule(rows.inner.equals(1) & (columns >= WARP), launches, huge)
