"""A team for each row: a few threads for a narrow row, a warp or a block for a wider one."""

from tvmops.compiler.graph import apply, ceil_div, maximum, minimum
from tvmops.compiler.nests import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda import whole_rows
from tvmops.schedules.cuda.schedule import MOST_THREADS, WARP, Launch
from tvmops.schedules.cuda.stretch import LONGEST_STRETCH, Traffic
from tvmops.schedules.cuda.team import Team
from tvmops.schedules.rows import as_rows

FEWEST_THREADS = 128


def schedule(nest: Nest) -> Schedule[Launch] | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    traffic = Traffic((rows.row, rows.column), rows.stores)
    chunks = ceil_div(rows.column.extent, traffic.chunk)
    # Up to a warp, a thread for each chunk. Beyond it, only threads that each get a full tile.
    wanted = maximum(minimum(chunks, WARP), chunks // (2 * traffic.tile))
    size = apply("power_of_two", minimum(wanted, MOST_THREADS))
    launch = whole_rows.launch(rows, traffic, Team(size, maximum(FEWEST_THREADS // size, 1)))
    return Schedule(rows.inner.equals(1) & (rows.column.extent < LONGEST_STRETCH), [launch])
