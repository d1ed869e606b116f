"""Reductions to one number, such as the sum of a loss's rows."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.row_tile import AccessPlan
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.segments import Segments
from tvmops.schedules.online import Group


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    first = nest.stores[0]
    segments = Segments(AccessPlan(first.value.args[1:], nest.stores))
    return Schedule(
        TRUE, segments.reduce(Group(nest.values), lambda emit: emit.store(*nest.stores))
    )
