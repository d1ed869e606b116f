"""Splits a product's term so that as many of its operands as possible are plain arrays.

A plain operand is copied asynchronously, and is never rounded.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvmops.ir.factors import conjuncts, parted, unmasked
from tvmops.ir.graph import TRUE, Node, apply, const, select, substitute, walk
from tvmops.ir.operations import NONZERO
from tvmops.schedules.contraction import Side, operands


@dataclass(frozen=True)
class Factored:
    """The sum of `left * right` where `mask` holds, times `scale` where `counts` does.

    Outside the mask one operand is 0, so only a sum that is not finite needs the mask itself.
    """

    left: Node
    right: Node
    mask: Node
    scale: Node
    counts: Node

    @property
    def term(self) -> Node:
        return select(self.mask, self.left * self.right, 0)

    @property
    def unguarded(self) -> "Factored":
        """The same where its sum is finite, with fewer tests on the left."""
        guards = [node for node in walk([self.left]) if node.op == NONZERO]
        left = substitute(self.left, dict.fromkeys(guards, TRUE))
        return replace(self, left=left, mask=functools.reduce(operator.and_, guards, self.mask))

    def finished(self, total: Node) -> Node:
        """A sum of no terms is 0, even beside an infinite factor."""
        guarded = self.mask is not TRUE and self.scale.op != "const"
        return select(self.counts & (~total.equals(0) if guarded else TRUE), total * self.scale, 0)


def factored(
    term: Node, rows: Sequence[Node], columns: Sequence[Node], summed: Sequence[Node] = ()
) -> Factored:
    """What does not vary along `summed`, if that is given, leaves the sum."""
    sides = operands(term, frozenset(rows), frozenset(columns))
    values, scale, counts = list(map(_zeroed, sides)), const(1, term.dtype), TRUE
    for place, value in enumerate(values if summed else ()):
        values[place], constant, test = parted(value, frozenset(summed))
        scale, counts = scale * constant, counts & test
    for along in summed if scale.op != "const" else ():
        counts &= along.extent > 0
    for own, other, axes in (1, 0, columns), (0, 1, rows):
        core, rest, test = parted(values[own], frozenset(axes))
        if is_plain(core) and not is_plain(values[other]):
            values[own], values[other] = core, select(test, values[other] * rest, 0)
    return Factored(values[0], values[1], sides[0].mask & sides[1].mask, scale, counts)


def is_plain(value: Node) -> bool:
    return unmasked(value)[1].op == "load"


def _zeroed(side: Side) -> Node:
    tests = (test for test in conjuncts(side.mask) if test is not apply(NONZERO, side.value))
    return select(functools.reduce(operator.and_, tests, TRUE), side.value, 0)
