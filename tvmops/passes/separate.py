"""Rewrites the sums over a table so that they need not wait for each other, and shows their masks.

    sum(exp(s - m) / z * v)  ->  sum(exp(s - m) * v where the mask holds) / z

It comes before reverse mode, which then finds the gradient of z from the rows of the result, with
no pass over the table.
"""

import math
from dataclasses import dataclass, replace

from tvmops.ir.axes import rename, split_test
from tvmops.ir.cutting import cut, expanded
from tvmops.ir.factors import conjuncts, facts_of, unmasked
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import (
    TRUE,
    Node,
    apply,
    const,
    loads,
    reduce,
    rewriter,
    select,
    substitute,
    walk,
)
from tvmops.ir.operations import MAX_SHIFTED, NONZERO
from tvmops.passes.tables import Family, families
from tvmops.transforms.shifts import cancelling

_MOST_TERMS = 6


def separated(function: Function) -> Function:
    if count := len(families(function)):  # That is harder to prove once the sums are apart.
        whole = expanded(function)
        cancel = cancelling(whole)
        function = replace(
            function,
            levels=frozenset(
                s.buffer for s in whole.stages if s.kind == "reduce" and s.value in cancel
            ),
        )
    for number in range(count):
        if number < len(found := families(function)):
            function = _with_plain_masks(function, found[number])
        if number < len(found := families(function)):
            stages = (_Sum(function, found[number], s).rewritten() for s in function.stages)
            function = cut(replace(function, stages=tuple(stages)))
    return function


def _with_plain_masks(function: Function, family: Family) -> Function:
    """Make a choice of a mask that is added, and spare each pair its divisions and logarithms."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if "float" not in node.dtype or node.op not in ("add", "div", "exp"):
            return None
        if not family.reads(node):
            return None
        if node.op == "div":
            return None if args[1].axes else args[0] * (1 / args[1])
        if node.op == "exp":
            gap, total = args[0].args if args[0].op == "sub" else args * 2
            normalised = gap.op == MAX_SHIFTED and total.op == "log"
            return apply("exp", gap) * (1 / total.args[0]) if normalised else None
        for own, other in args, args[::-1]:
            test, kept = unmasked(own, -math.inf)
            if test is not TRUE and not family.reads(test):
                inner = rule(node, (kept, other))
                return select(test, kept + other if inner is None else inner, -math.inf)
        return None

    return cut(function.rewritten(rewriter(rule)))


@dataclass(frozen=True)
class _Term:
    """`factor * varying` where both tests hold. Only `varying` and `guard` vary along the sum."""

    factor: Node
    varying: Node
    counts: Node = TRUE
    guard: Node = TRUE

    def times(self, other: "_Term") -> "_Term":
        tests = self.counts & other.counts, self.guard & other.guard
        return _Term(self.factor * other.factor, self.varying * other.varying, *tests)


class _Sum:
    def __init__(self, function: Function, family: Family, stage: Stage) -> None:
        self._function, self._family, self._stage = function, family, stage
        self._along = stage.loops[-1] if stage.loops else TRUE
        self._awaited = {s.buffer for s in family.consumers if s.value.op == "sum"}
        for other in function.stages:
            if other.kind == "map" and any(read.data in self._awaited for read in other.loads):
                self._awaited.add(other.buffer)

    def rewritten(self) -> Stage:
        stage, family = self._stage, self._family
        if stage not in family.consumers or stage.value.op != "sum":
            return stage
        if self._along not in family.pair_of(stage) or "float" not in stage.value.dtype:
            return stage
        term = stage.value.args[0]
        terms = self._terms(term, TRUE) or [_Term(const(1, term.dtype), term)]
        parts = [self._total(each) for each in terms]
        return replace(stage, value=sum(parts[1:], parts[0]))

    def _total(self, term: _Term) -> Node:
        guard, varying = unmasked(term.varying, 0)
        guard &= term.guard
        total = reduce("sum", select(guard & self._weighs(varying), varying, 0), self._along)
        if term.factor is const(1, total.dtype):
            return select(term.counts, total, 0)
        # A sum of no terms is 0, even beside an infinite factor.
        finite = (apply("abs", term.factor) < math.inf) | apply(NONZERO, total)
        counts = self._along.extent > 0 if guard is TRUE else finite
        return select(term.counts & counts, total * term.factor, 0)

    def _weighs(self, node: Node) -> Node:
        """Return the test outside which a mask makes a term's weight 0."""
        test, inside = unmasked(node, 0)
        if inside.op in ("mul", "div"):
            for factor in inside.args[: 2 if inside.op == "mul" else 1]:
                test &= self._weighs(factor)
        elif inside.op in ("exp", "exp2", "sigmoid"):
            (score,) = inside.args
            while score.op in (MAX_SHIFTED, "sub") or _scales(score):
                score = score.args[0]
            test &= unmasked(score, -math.inf)[0]
        pair, mask = self._family.pair_of(self._stage), TRUE
        for part in conjuncts(test):
            if not (part.axes.isdisjoint(pair) or self._family.reads(part) or self._waits(part)):
                mask &= part
        return mask

    def _waits(self, node: Node) -> bool:
        return any(read.data in self._awaited for read in loads([node]))

    def _terms(self, node: Node, guard: Node) -> list[_Term] | None:
        """Write a node as a sum of terms whose varying parts wait for no other sum."""
        one, along = const(1, node.dtype), self._along
        if along not in node.axes:
            return [_Term(node, one) if self._waits(node) else _Term(one, node)]
        test, inside = unmasked(node, 0)
        if test is not TRUE:
            counts, varies = split_test(test, along)
            found = None if self._waits(varies) else self._terms(inside, guard & varies)
            return found and [_Term(one, one, counts, varies).times(term) for term in found]
        if node.op == "exp" and (below := self._below_peak(node.args[0], guard)):
            return [below]
        # Only logarithms of probabilities are multiplied out. Other differences might cancel.
        spreads = node.op in ("add", "sub") and self._waits(node) and _has_gap(node)
        if node.op not in ("mul", "div") and not spreads:
            return None if self._waits(node) else [_Term(one, node)]
        left, right = (self._terms(arg, guard) for arg in node.args)
        if node.op == "div":
            by = node.args[1]
            if left is None or (along in by.axes and self._waits(by)):
                return None
            if self._waits(by):
                return [replace(term, factor=term.factor / by) for term in left]
            return [replace(term, varying=term.varying / by) for term in left]
        if left is None or right is None:
            return None
        if node.op == "mul":
            found = [a.times(b) for a in left for b in right]
        else:
            sign = one if node.op == "add" else const(-1, node.dtype)
            found = left + [_Term(sign, one).times(term) for term in right]
        return found if len(found) <= _MOST_TERMS else None

    def _below_peak(self, exponent: Node, guard: Node) -> _Term | None:
        """Measure a score from its row's own maximum, where it is from a function of that."""
        if exponent.op != "sub" or self._along in exponent.args[1].axes:
            return None
        (score, level), facts = exponent.args, facts_of(conjuncts(guard))
        for read in loads([level]):
            source = self._function.definitions.get(read.data)
            if source not in self._family.consumers or source is None or source.value.op != "amax":
                continue
            meanings = dict(zip(source.loops, (*read.args, self._along), strict=True))
            body = rename(source.value.args[0], meanings)
            if substitute(body, facts) is substitute(score, facts):
                below = apply("exp", apply(MAX_SHIFTED, body - read))
                if level is read:
                    return _Term(const(1, read.dtype), below)
                return _Term(apply("exp", read - level), below, ~read.equals(-math.inf))
        return None


def _scales(node: Node) -> bool:
    return node.op == "mul" and node.args[1].op == "const" and node.args[1].data > 0


def _has_gap(node: Node) -> bool:
    return any(inner.op == MAX_SHIFTED for inner in walk([node]))
