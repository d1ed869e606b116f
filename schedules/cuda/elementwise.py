"""Stores with no reduction, along one long axis."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE, walk
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import WARP
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.segments import SEGMENT, Segments
from tvmops.schedules.rows import as_rows


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch] | None:
    axes, rows = nest.stores[0].axes, as_rows(nest)
    uniform = len(axes) in (1, 2) and all(store.axes == axes for store in nest.stores)
    if not uniform or any(node.is_reduction for node in walk(nest.values)):
        return None
    launch = Segments.tuned(axes, nest.stores, knobs).store([(TRUE, nest.stores)])
    if rows is None:
        return Schedule(TRUE, [launch])
    # Short rows are left to the rule that gives a block several.
    long = rows.column.extent >= SEGMENT
    return Schedule(rows.inner.equals(1) & (rows.column.extent >= WARP), [launch], long)
