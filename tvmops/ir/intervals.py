"""Interval arithmetic on indices: what a test can give while its axes stay within ranges.

The answers are expressions, for a kernel to work out. Whatever cannot be read is unknown.
"""

import functools
from collections.abc import Callable, Mapping

from tvmops.ir.graph import FALSE, TRUE, Node, apply, maximum, minimum, select, walk
from tvmops.ir.indexing import QUOTIENTS
from tvmops.ir.operations import INSIDE
from tvmops.runtime.dtypes import BOOL, INDEX

# The least and the greatest value. For a test: that it holds everywhere, and that it may somewhere.
Interval = tuple[Node, Node]
_UNKNOWN = FALSE, TRUE
_LARGEST_FACTOR = 2**31  # With a larger one, as in a hash, a product may wrap.


def outcomes(test: Node, ranges: Mapping[Node, Interval]) -> Interval:
    """Return the conditions that a test surely holds at all points, and that it may at some."""
    ends, wraps = _evaluated(test, ranges)
    always, ever = ends or _UNKNOWN
    return always & ~wraps, ever | wraps


def interval(index: Node, ranges: Mapping[Node, Interval]) -> Interval | None:
    """Return an index's least and greatest values, unless its arithmetic overflows."""
    return _evaluated(index, ranges)[0]


def _evaluated(root: Node, ranges: Mapping[Node, Interval]) -> tuple[Interval | None, Node]:
    """Return also the test that something may have wrapped."""
    found: dict[Node, Interval | None] = dict(ranges)
    wraps = FALSE
    for node in walk([root], ranges):
        args = [known for arg in node.args if (known := found[arg])]
        if node.axes.isdisjoint(ranges):
            found[node] = node, node
        elif len(args) == len(node.args) and node.dtype in (INDEX, BOOL):
            found[node] = ends = _applied(node, *args)
            if ends and node.op in ("add", "sub"):
                wraps |= ends[1] < ends[0]
            for low, high in args if node.op == "mul" else ():
                wraps |= (low < -_LARGEST_FACTOR) | (high > _LARGEST_FACTOR)
        else:
            found[node] = None
        if node.dtype == BOOL:
            found[node] = found[node] or _UNKNOWN
    return found[root], wraps


def _applied(node: Node, a: Interval, *rest: Interval) -> Interval | None:
    op, b = node.op, (a, *rest)[-1]
    if op == INSIDE:
        return a
    if op == "select" and node.dtype == INDEX:
        (always, ever), (then, otherwise) = a, rest
        low, high = (
            select(always, x, select(ever, either(x, y), y))
            for either, x, y in zip((minimum, maximum), then, otherwise, strict=True)
        )
        return low, high
    if node.dtype == BOOL:
        return _test(op, node.args[0].dtype, a, b)
    if op in ("add", "min", "max"):
        return apply(op, a[0], b[0]), apply(op, a[1], b[1])
    if op == "sub":
        return a[0] - b[1], a[1] - b[0]
    if op == "mul" or (op in QUOTIENTS and b[0] is b[1]):
        return _hull(functools.partial(apply, op), a, b)
    if op == "floormod" and b[0] is b[1]:
        same = (b[0] > 0) & apply("eq", *(apply("floordiv", end, b[0]) for end in a))
        low, high = (apply(op, end, b[0]) for end in a)
        return select(same, low, minimum(b[0] + 1, 0)), select(same, high, maximum(b[0] - 1, 0))
    return None


def _hull(operation: Callable[[Node, Node], Node], a: Interval, b: Interval) -> Interval:
    corners = list(dict.fromkeys(operation(x, y) for x in a for y in b))
    return functools.reduce(minimum, corners), functools.reduce(maximum, corners)


def _test(op: str, operands: str, a: Interval, b: Interval) -> Interval | None:
    if operands == BOOL:
        if op in ("and", "or"):
            return apply(op, a[0], b[0]), apply(op, a[1], b[1])
        return (~a[1], ~a[0]) if op == "not" else None
    if op in ("lt", "le"):
        return apply(op, a[1], b[0]), apply(op, a[0], b[1])
    if op not in ("eq", "ne"):
        return None
    always, ever = a[0].equals(b[1]) & a[1].equals(b[0]), (a[0] <= b[1]) & (b[0] <= a[1])
    return (always, ever) if op == "eq" else (~ever, ~always)
