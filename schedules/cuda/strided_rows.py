"""A class axis that is not last: neighbouring threads take the rows that are adjacent."""

from collections.abc import Mapping

from tvmops.ir.graph import apply, const, maximum, minimum, select
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda import whole_rows
from tvmops.schedules.cuda.emitter import WARP
from tvmops.schedules.cuda.row_tile import AccessPlan
from tvmops.schedules.cuda.schedule import MOST_THREADS, Launch
from tvmops.schedules.cuda.thread_group import InterleavedThreadGroup
from tvmops.schedules.rows import as_rows

SHORT_ROW = 64  # Up to here a thread takes a whole row.
SHORT_ROWS_PER_BLOCK = 128
LONG_ROWS_PER_BLOCK = 16  # They fill a 32-byte sector in any type. device.h has room for no more.


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch] | None:
    rows = as_rows(nest)
    if rows is None or rows.inner is const(1):
        return None
    access = AccessPlan((rows.row, rows.column), rows.stores, adjacent=False)
    columns = rows.column.extent
    side_by_side = apply("power_of_two", minimum(rows.inner, LONG_ROWS_PER_BLOCK))
    wanted = apply("power_of_two", columns // (2 * access.tile))
    wanted = const(knobs["team"]) if "team" in knobs else wanted
    size = minimum(maximum(wanted, WARP // side_by_side), MOST_THREADS // side_by_side)
    short = const(knobs["team"]).equals(1) if "team" in knobs else columns <= SHORT_ROW
    team = InterleavedThreadGroup(
        select(short, 1, size), select(short, SHORT_ROWS_PER_BLOCK, side_by_side)
    )
    return Schedule(
        ~rows.inner.equals(1), [whole_rows.launch(rows, access, team, knobs.get("resident", 1))]
    )
