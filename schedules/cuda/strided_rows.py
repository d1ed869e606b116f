"""A class axis that is not last: a thread for each row, so that a warp reads adjacent memory."""

from tvmops.compiler.graph import const, select
from tvmops.compiler.program import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda import whole_rows
from tvmops.schedules.cuda.schedule import WARP, Launch
from tvmops.schedules.cuda.stretch import Traffic
from tvmops.schedules.rows import as_rows

SHORT_ROW = 64  # Longer rows get small blocks, whose rows can still stay in shared memory.


def schedule(nest: Nest) -> Schedule[Launch] | None:
    rows = as_rows(nest)
    if rows is None or rows.inner is const(1):
        return None
    traffic = Traffic((rows.row, rows.column), rows.stores, adjacent=False)
    threads = select(rows.column.extent <= SHORT_ROW, 4 * WARP, WARP)
    return Schedule(~rows.inner.equals(1), [whole_rows.launch(rows, traffic, const(1), threads)])
