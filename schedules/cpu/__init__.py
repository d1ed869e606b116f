"""The CPU's rules, in the order in which a kernel tries their conditions."""

from tvmops.schedules.cpu import (
    columns,
    elementwise,
    fallback,
    huge_rows,
    narrow_rows,
    strided_rows,
    totals,
    wide_rows,
)
from tvmops.schedules.cpu.schedule import Rule

RULES: dict[str, Rule] = {
    "totals": totals.schedule,
    "elementwise": elementwise.schedule,
    "columns": columns.schedule,
    "strided_rows": strided_rows.schedule,
    "narrow_rows": narrow_rows.schedule,
    "huge_rows": huge_rows.schedule,
    "wide_rows": wide_rows.schedule,
    "fallback": fallback.schedule,
}
