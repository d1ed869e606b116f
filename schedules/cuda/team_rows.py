"""A team for each row: a few threads for a narrow row, a warp or a block for a wider one."""

from collections.abc import Mapping

from tvmops.ir.graph import apply, ceil_div, maximum, minimum
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda import whole_rows
from tvmops.schedules.cuda.emitter import WARP
from tvmops.schedules.cuda.row_tile import LONGEST_STRETCH, AccessPlan
from tvmops.schedules.cuda.schedule import MOST_THREADS, Launch
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.rows import as_rows, reduction_groups

FEWEST_THREADS = 128
MOST_TERMS = 512  # That a thread adds in the compute type. This bounds the error.


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch] | None:
    rows = as_rows(nest)
    if rows is None:
        return None
    access = AccessPlan((rows.row, rows.column), rows.stores, tile_bytes=knobs.get("tile_bytes"))
    chunks = ceil_div(rows.column.extent, access.chunk)
    # Up to a warp, a thread for each chunk. Beyond it, only threads that each get a full tile.
    wanted = maximum(minimum(chunks, WARP), chunks // (2 * access.tile))
    if "team" in knobs:
        wanted = maximum(ceil_div(rows.column.extent, MOST_TERMS), knobs["team"])
    size = apply("power_of_two", minimum(wanted, MOST_THREADS))
    team = ThreadGroup(size, maximum(knobs.get("block", FEWEST_THREADS) // size, 1))
    launch = whole_rows.launch(rows, access, team, knobs.get("resident", 1))
    longest = MOST_TERMS * MOST_THREADS if reduction_groups(rows.nodes) else LONGEST_STRETCH - 1
    return Schedule(rows.inner.equals(1) & (rows.column.extent <= longest), [launch])
