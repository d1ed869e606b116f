"""CUDA's rules, in the order in which a call tries their conditions."""

from tvmops.schedules.cuda import (
    columns,
    elementwise,
    fallback,
    huge_rows,
    strided_rows,
    team_rows,
    totals,
)
from tvmops.schedules.cuda.schedule import Rule

RULES: dict[str, Rule] = {
    "totals": totals.schedule,
    "elementwise": elementwise.schedule,
    "columns": columns.schedule,
    "strided_rows": strided_rows.schedule,
    "huge_rows": huge_rows.schedule,
    "team_rows": team_rows.schedule,
    "fallback": fallback.schedule,
}
