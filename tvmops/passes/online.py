"""The online rewrite: derives how a sum below a maximum changes when that maximum rises.

The pass that finds the maximum can then take the sum, because exp(gap + d) = exp(gap) * exp(d).
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvmops.ir.graph import (
    Node,
    apply,
    cast,
    const,
    intern,
    make,
    maximum,
    select,
    substitute,
    walk,
)
from tvmops.ir.operations import MAX_SHIFTED

_MOST_SUMS = 16  # A correction may need sums that the formula has not: sum(gap) needs a count.


@dataclass(frozen=True)
class _Factor:
    """`d`, by which a peak's rise moves its gaps, or else `function(rate * d)`."""

    peak: Node
    function: str = ""
    rate: Node | None = None


# A term at the gaps + d, as a sum of terms at the gaps, each times some factors.
Parts = dict[tuple[_Factor, ...], Node]
Values = Mapping[Node, Node]


@dataclass(frozen=True)
class Corrections:
    """`moved` has the parts of each sum that depends on a peak. They may use the `plain` sums."""

    gaps: Values
    moved: Mapping[Node, Parts]
    plain: Sequence[Node] = ()

    def scales(self, total: Node) -> bool:
        """Tell whether a sum is only multiplied."""
        return list(self.moved[total].values()) == [total]

    def corrected(self, sums: Values, old: Values, new: Values) -> dict[Node, Node]:
        """Return those of these sums that move, below the `new` peaks and not the `old`."""
        shifts = {
            p: substitute(gap, {p.args[0]: old[p], p: new[p]}) for p, gap in self.gaps.items()
        }
        same = functools.reduce(operator.and_, (d.equals(0) for d in shifts.values()))
        result = {}
        for total in (total for total in self.moved if total in sums):
            parts = [_scaled(sums[s], factors, shifts) for factors, s in self.moved[total].items()]
            result[total] = select(same, sums[total], sum(parts[1:], parts[0]))
        return result


def _scaled(value: Node, factors: Sequence[_Factor], shifts: Values) -> Node:
    """An exponential goes first, since it may bring a huge shift back into range."""
    product = value
    for factor in sorted(factors, key=lambda factor: not factor.function):
        d = cast(shifts[factor.peak], value.dtype)
        product *= (
            apply(factor.function, d * cast(factor.rate, d.dtype)) if factor.rate is not None else d
        )
    return select(value.equals(0), 0, product) if factors else value


def finite(peak: Node) -> Node:
    """Raise -inf to the lowest number, so that a stretch of masked elements gives no NaN."""
    return maximum(peak, float(np.finfo(peak.dtype).min))


def corrections(peaks: Sequence[Node], sums: Sequence[Node]) -> Corrections | None:
    """Return None unless every one of these sums has a correction."""
    if any(peak.op != "amax" for peak in peaks) or any(total.op != "sum" for total in sums):
        return None
    gaps = {peak: _gap(peak, sums) for peak in peaks}
    if any(p.args[1] in substitute(gap, {p.args[0]: p}).axes for p, gap in gaps.items()):
        return None
    plain, moved, pending = [], {}, list(sums)
    for total in pending:
        term, along = total.args
        if not _depends(term, gaps):
            plain.append(total)
            continue
        if (parts := _parts(term, gaps, along)) is None:
            return None
        moved[total] = {key: intern("sum", t.dtype, (t, along)) for key, t in parts.items()}
        pending += [s for s in dict.fromkeys(moved[total].values()) if s not in pending]
        if len(pending) > len(sums) + _MOST_SUMS:
            return None
    return Corrections(gaps, moved, plain)


def _gap(peak: Node, sums: Sequence[Node]) -> Node:
    element, along = peak.args
    marked = (n for n in reversed(walk(sums)) if n.op == MAX_SHIFTED and along in n.axes)
    return next((node for node in marked if peak in walk([node])), element - peak)


def _depends(node: Node, gaps: Values) -> bool:
    return not gaps.keys().isdisjoint(walk([node]))


def _parts(term: Node, gaps: Values, along: Node) -> Parts | None:
    if not _depends(term, gaps):
        return {(): term}
    for peak, gap in gaps.items():
        if term is gap:
            return {(): gap, (_Factor(peak),): const(1, gap.dtype)}
        if term.op == "select" and term.args[0] is gap.equals(0) and len(gaps) == 1:
            return _parts(term.args[2], gaps, along)  # Nothing is at the new peak.
    if term in gaps:  # A peak outside its gap, as in a count of ties.
        return None
    operands = [_parts(arg, gaps, along) for arg in term.args]
    known = [parts for parts in operands if parts is not None]
    if len(known) < len(operands):
        return None
    if term.op in ("exp", "exp2"):
        rates = {key: rate for key, rate in known[0].items() if key}
        for (first, *more), rate in rates.items():
            if more or first.function or rate.axes or _depends(rate, gaps):
                return None
        return {tuple(_Factor(key[0].peak, term.op, rate) for key, rate in rates.items()): term}
    return _combined(term, known, [_depends(arg, gaps) for arg in term.args])


def _combined(term: Node, operands: list[Parts], depends: list[bool]) -> Parts | None:
    zero, result = const(0, term.dtype), Parts()
    if term.op in ("add", "sub"):
        left, right = operands
        for key in left | right:
            both = make(term.op, term.dtype, (left.get(key, zero), right.get(key, zero)))
            result[key] = both if key in right else left[key]
        return result
    if term.op == "mul":
        for (a, x), (b, y) in ((p, q) for p in operands[0].items() for q in operands[1].items()):
            result[a + b] = result[a + b] + x * y if a + b in result else x * y
        return result
    place = depends.index(True)
    masks = term.op == "select" and place > 0 and term.args[3 - place] is zero
    if sum(depends) > 1 or not (masks or (term.op == "div" and place == 0)):
        return None
    return {
        key: make(term.op, term.dtype, (*term.args[:place], part, *term.args[place + 1 :]))
        for key, part in operands[place].items()
    }
