"""The CPU's rules for each kind of nest, in the order in which a kernel tries their conditions."""

from dataclasses import replace

from tvmops.ir.graph import walk
from tvmops.ir.nest import Nest
from tvmops.ir.operations import OPERATIONS
from tvmops.schedules.choice import Rules
from tvmops.schedules.cpu import (
    chain,
    columns,
    elementwise,
    fallback,
    huge_rows,
    lanes,
    largest,
    narrow_rows,
    product,
    scan,
    scatter,
    strided_rows,
    totals,
    wide_rows,
)
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.subnormals import without_subnormal_products

# Instructions for each element. A longer body keeps the processor busy without unrolling, which
# would only lengthen the compile.
_MOST_UNROLLED = 400


def _prepared(nest: Nest, machine: Machine) -> tuple[Nest, Machine]:
    """A computed index is tested at each turn of a loop, and a short turn passes more often."""
    if nest.kind in ("product", "chain", "scan", "largest", "scatter"):
        return nest, machine
    nodes = [node for node in walk(nest.values) if len(node.axes) > 1]
    computed = any(node.op == "load" and node.args[-1].op != "axis" for node in nodes)
    if (
        computed
        or sum(OPERATIONS[node.op].cost for node in nodes if node.op in OPERATIONS) > _MOST_UNROLLED
    ):
        machine = replace(machine, unroll=1)
    return without_subnormal_products(nest), machine


RULES: Rules[Step] = Rules(
    {
        "totals": {"totals": totals.schedule},
        "columns": {"columns": columns.schedule},
        "scatter": {"sorted_rows": scatter.by_rows, "scatter": scatter.in_turn},
        "scan": {"scan": scan.schedule},
        "largest": {
            "rounds": largest.by_rounds,
            "radix": largest.by_radix,
            "largest": largest.by_heap,
        },
        "product": {
            "runs": product.by_runs,
            "product": product.schedule,
            "fallback": fallback.schedule,
        },
        "chain": {"chain": chain.schedule},
        "loops": {
            "lanes": lanes.schedule,
            "elementwise": elementwise.schedule,
            "strided_rows": strided_rows.schedule,
            "narrow_rows": narrow_rows.schedule,
            "huge_rows": huge_rows.schedule,
            "wide_rows": wide_rows.schedule,
            "fallback": fallback.schedule,
        },
    },
    _prepared,
)
