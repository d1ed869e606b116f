"""Stores with no reduction, along one long axis."""

from tvmops.compiler.graph import TRUE, walk
from tvmops.compiler.nests import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.segments import SEGMENT, Segments
from tvmops.schedules.cuda.stretch import Traffic
from tvmops.schedules.rows import as_rows


def schedule(nest: Nest) -> Schedule[Launch] | None:
    axes, rows = nest.stores[0].axes, as_rows(nest)
    uniform = len(axes) in (1, 2) and all(store.axes == axes for store in nest.stores)
    if not uniform or any(node.is_reduction for node in walk(nest.values)):
        return None
    # Short rows are left to the rule that gives a block several.
    condition = TRUE if rows is None else rows.inner.equals(1) & (rows.column.extent >= SEGMENT)
    return Schedule(condition, [Segments(Traffic(axes, nest.stores)).store([(TRUE, nest.stores)])])
