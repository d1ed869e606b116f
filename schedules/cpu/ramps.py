"""Finds when the lanes of an index are evenly spaced, so that a load can take them as one vector.

`c + 1` always is. `(c + half) % size` is, except in the one vector where it wraps, so it comes with
a test that a kernel makes once for each vector.
"""

from dataclasses import dataclass

from tvmops.ir.graph import TRUE, Node, apply, cast, const, is_natural, make, walk
from tvmops.ir.indexing import QUOTIENTS, REMAINDERS
from tvmops.ir.operations import CARRY, INSIDE, SCAN
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.schedules.memory import JUMPED

_ZERO = const(0)
_STEEPEST = 2**31  # With more, the lanes between two that are in range might have wrapped.


@dataclass(frozen=True)
class Ramp:
    """Where `holds`, lane i is `first + i * slope`. A test has a slope of 0."""

    first: Node
    slope: Node = _ZERO
    holds: Node = TRUE


@dataclass(frozen=True)
class Ramps:
    """The indices in one vector, whose lanes are the points of `axis` from `start` on."""

    axis: Node
    start: Node
    lanes: int

    def of(self, root: Node) -> Ramp | None:
        found: dict[Node, Ramp | None] = {self.axis: Ramp(self.start, const(1))}
        for node in (n for n in walk([root], {self.axis}) if self.axis in n.axes):
            args = [found[arg] if arg in found else Ramp(arg) for arg in node.args]
            known = [arg for arg in args if arg]
            whole = node.dtype in (INDEX, BOOL) and len(known) == len(args)
            found[node] = ramp = self._applied(node, *known) if whole else None
            for arg in known if ramp else ():
                assert ramp
                found[node] = ramp = Ramp(ramp.first, ramp.slope, arg.holds & ramp.holds)
        return found[root] if root in found else Ramp(root)

    def last(self, ramp: Ramp) -> Node:
        return ramp.first + ramp.slope * (self.lanes - 1)

    def _applied(self, node: Node, a: Ramp, *rest: Ramp) -> Ramp | None:
        op, args = node.op, (a, *rest)
        if op in ("load", CARRY, SCAN) or node.is_reduction:
            return None
        first = make(op, node.dtype, tuple(arg.first for arg in args), node.data)
        if op == INSIDE or all(arg.slope is _ZERO for arg in args):
            return Ramp(first, a.slope)
        b = args[-1]
        if op in ("add", "sub"):
            return Ramp(first, apply(op, a.slope, b.slope))
        if op == "mul" and _ZERO in (a.slope, b.slope):
            slope = a.slope * b.first + b.slope * a.first
            gentle = abs(slope.data) < _STEEPEST if slope.op == "const" else is_natural(slope)
            return Ramp(
                first, slope, TRUE if gentle else (slope < _STEEPEST) & (slope > -_STEEPEST)
            )
        if op in ("lt", "le"):
            last = apply(op, self.last(a), self.last(b))
            return Ramp(first, _ZERO, (first & last) | (~first & ~last))
        if op == "select":
            then, otherwise = rest
            return Ramp(first, otherwise.slope) if then.slope is otherwise.slope else None
        if op in ("min", "max") and _ZERO in (a.slope, b.slope):  # A clamp that does not bite.
            moving = a if b.slope is _ZERO else b
            last = apply(op, self.last(a), self.last(b))
            return Ramp(
                moving.first,
                moving.slope,
                first.equals(moving.first) & last.equals(self.last(moving)),
            )
        if op == JUMPED:  # Counted as 1 each, the jumps cannot cancel.
            counts = {jump: cast(~jump.equals(0), INDEX) for jump in first.args[2::2]}
            ends = (
                make(
                    op,
                    INDEX,
                    (at, *(counts[n] if i % 2 else n for i, n in enumerate(first.args[1:]))),
                )
                for at in (a.first, self.last(a))
            )
            return Ramp(first, _ZERO, apply("eq", *ends))
        return self._divided(op, first, a, b) if op in (*QUOTIENTS, *REMAINDERS) else None

    def _divided(self, op: str, first: Node, a: Ramp, b: Ramp) -> Ramp | None:
        if b.slope is not _ZERO or (b.first.op == "const" and abs(b.first.data) < self.lanes):
            return None
        ends = (apply(REMAINDERS.get(op, op), at, b.first) for at in (a.first, self.last(a)))
        same = apply("eq", *ends)
        return (
            Ramp(first, _ZERO, same)
            if op in QUOTIENTS
            else Ramp(first, a.slope, same & ~b.first.equals(0))
        )
