"""CUDA's rules for each kind of nest, in the order in which a call tries their conditions."""

from functools import partial

from tvmops.ir.program import Program
from tvmops.schedules.choice import Rules
from tvmops.schedules.cuda import (
    chain,
    columns,
    elementwise,
    fallback,
    huge_rows,
    largest,
    product,
    scan,
    scatter,
    strided_rows,
    team_rows,
    totals,
)
from tvmops.schedules.cuda.schedule import Launch


def rules_for(program: Program) -> Rules[Launch]:
    half = program.half
    return Rules(
        {
            "totals": {"totals": totals.schedule},
            "columns": {"columns": columns.schedule},
            "scatter": {"scatter": scatter.schedule},
            "scan": {"scan": scan.schedule},
            "largest": {"largest": largest.schedule},
            "product": {"product": partial(product.schedule, half), "fallback": fallback.schedule},
            "chain": {"chain": partial(chain.schedule, half)},
            "loops": {
                "elementwise": elementwise.schedule,
                "strided_rows": strided_rows.schedule,
                "huge_rows": huge_rows.schedule,
                "team_rows": team_rows.schedule,
                "fallback": fallback.schedule,
            },
        }
    )
