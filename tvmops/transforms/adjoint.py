"""The gradient that reaches one node of a graph, as a product that exists under a test."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.axes import either, in_memory_order, rename, split_test
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import conjuncts
from tvmops.ir.graph import TRUE, Node, apply, cast, const, reduce, select, walk
from tvmops.ir.operations import NONZERO
from tvmops.transforms.singularities import is_exponential


@dataclass(frozen=True)
class Adjoint:
    """The product of `factors` where `live` holds, and exactly 0 elsewhere.

    The test is applied last, so a branch that is not taken never multiplies its 0 by a NaN.
    """

    live: Node
    factors: tuple[Node, ...]

    @staticmethod
    def of_total(total: Node) -> "Adjoint":
        """Return the adjoint that is a sum, in which no term may have arrived."""
        return Adjoint(apply(NONZERO, total), (total,))

    def value(self, dtype: str) -> Node:
        return select(self.live, product(self.factors, dtype), 0)

    def live_along(self, axes: Iterable[Node]) -> Node:
        """Return the test at a point of more axes, which therefore are not empty."""
        return _given(self.live, {along.extent > 0 for along in axes})

    def renamed(self, meanings: Mapping[Node, Node], hold: Holder) -> "Adjoint":
        live, *factors = (rename(node, meanings, hold) for node in (self.live, *self.factors))
        return Adjoint(live, tuple(factors))

    def summed(
        self, axes: Iterable[Node], dtype: str, masks: Mapping[Node, Node] | None = None
    ) -> "Adjoint":
        """Add up along axes. What an axis does not vary stays outside its sum, except `masks`."""
        result = self
        for along in reversed(in_memory_order(list(axes), self.value(dtype))):
            live, inner = split_test(result.live, along)
            for test in conjuncts(live):
                if masks and masks.get(test) is along:
                    inner &= test
            varying = [factor for factor in result.factors if along in factor.axes]
            total = reduce("sum", Adjoint(inner, tuple(varying)).value(dtype), along)
            # Perhaps there was no term, or none was live.
            live &= along.extent > 0 if inner is TRUE else apply(NONZERO, total)
            result = Adjoint(live, (total, *(f for f in result.factors if f not in varying)))
        return result


def _given(test: Node, facts: set[Node]) -> Node:
    if facts and test.op in ("and", "or"):
        return apply(test.op, *(_given(arg, facts) for arg in test.args))
    return TRUE if test in facts else test


def product(factors: Sequence[Node], dtype: str) -> Node:
    """Multiply those of fewer axes first, so that each product is made in its outermost loop."""
    constant = const(math.prod(f.data for f in factors if f.op == "const"), dtype)
    ordered = sorted((f for f in factors if f.op != "const"), key=lambda f: len(f.axes))
    widest = max([dtype, *(factor.dtype for factor in ordered)])
    total = cast(constant, widest)
    for factor in ordered:
        # The reciprocal of a subnormal number overflows, where the quotient may not.
        divides = _is_reciprocal(factor) and total.axes <= factor.axes
        total = total / cast(factor.args[1], widest) if divides else total * cast(factor, widest)
    return cast(total, dtype)


def chained(factors: Sequence[Node], more: Sequence[Node]) -> tuple[Node, ...]:
    """Return the factors of both.

    An exponential goes over a divisor that grows with it. Apart, one of the two would take the
    product out of range before the other brought it back.
    """
    result = list(factors)
    for factor in more:
        over = (
            place
            for place, other in reversed(list(enumerate(result)))
            if _is_reciprocal(other) and other.axes == factor.axes and other.dtype == factor.dtype
            if factor.args[0] in walk([other])
        )
        if is_exponential(factor) and (place := next(over, None)) is not None:
            result[place] = factor / result[place].args[1]
        else:
            result.append(factor)
    return tuple(result)


def _is_reciprocal(node: Node) -> bool:
    return node.op == "div" and node.args[0] is const(1, node.dtype)


def added(parts: Sequence[Adjoint], dtype: str) -> Adjoint:
    """Return the sum, with the factors that all share taken out."""
    if len(parts) == 1:
        return parts[0]
    shared = functools.reduce(operator.and_, (Counter(part.factors) for part in parts))
    rests: dict[Node, Node] = {}
    for part in parts:
        rest = product(list((Counter(part.factors) - shared).elements()), dtype)
        rests[part.live] = rests[part.live] + rest if part.live in rests else rest
    match list(rests):
        case [live]:
            total = rests[live]
        case [a, b] if a is ~b:
            live, total = TRUE, select(a, rests[a], rests[b])
        case tests:
            live = either(tests)
            total = functools.reduce(operator.add, (select(t, rests[t], 0) for t in tests))
    return Adjoint(live, (*shared.elements(), total))
