"""Merges the pass that finds a row's maximum with the pass that sums over the gap below it.

While the maximum so far still rises, the sums so far can be corrected by formula, because
exp(gap + d) = exp(gap) * exp(d). That saves one read of a row that does not stay on the chip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Node, apply, cast, const, intern, make, select, substitute, walk
from tvmops.ir.operations import MAX_SHIFTED
from tvmops.schedules.rows import reduction_groups

# A term at gap + d, for d < 0, as a sum of terms at gap, each times 1, d or exp(d).
Parts = list[tuple[str, Node]]


@dataclass(frozen=True)
class Group:
    """Reductions that share one pass. Those in `moved` depend on `peak`, one of the rest."""

    plain: Sequence[Node]
    peak: Node | None = None
    gap: Node | None = None
    moved: Mapping[Node, Parts] | None = None

    @property
    def dependent(self) -> list[Node]:
        return list(self.moved or ())

    @property
    def reductions(self) -> list[Node]:
        return [*self.plain, *self.dependent]

    def corrected(self, sums: Mapping[Node, Node], old: Node, new: Node) -> dict[Node, Node]:
        """Return the dependent sums below the peak `new`, given all the sums below `old`."""
        assert self.peak is not None and self.gap is not None and self.moved is not None
        d = substitute(self.gap, {self.peak.args[0]: old, self.peak: new})
        result = {}
        for reduction, parts in self.moved.items():
            rise, total = cast(d, sums[reduction].dtype), const(0, sums[reduction].dtype)
            for factor, source in parts:
                value = sums[source]
                if factor == "d":
                    value = select(value.equals(0), 0, value * rise)
                total += value * apply("exp", rise) if factor == "exp" else value
            result[reduction] = select(d.equals(0), sums[reduction], total)
        return result


def groups(nodes: Sequence[Node]) -> list[Group]:
    """Return a row's passes in order, with two merged wherever the formula allows."""
    result: list[Group] = []
    for group in reduction_groups(nodes):
        merged = _merged(result[-1].plain, group) if result and result[-1].peak is None else None
        result[len(result) - bool(merged) :] = [merged or Group(group)]
    return result


def _merged(first: Sequence[Node], second: Sequence[Node]) -> Group | None:
    needed = [node for node in walk(r.args[0] for r in second) if node in first]
    if len(needed) != 1 or needed[0].op != "amax" or any(r.op != "sum" for r in second):
        return None
    peak = needed[0]
    element, along = peak.args
    nodes = walk(second)
    gap = next(
        (n for n in reversed(nodes) if n.op == MAX_SHIFTED and along in n.axes), element - peak
    )
    if along in substitute(gap, {element: peak}).axes:
        return None
    plain, moved, pending = list(first), {}, list(second)
    while pending:
        reduction = pending.pop(0)
        if reduction in moved or reduction in plain:
            continue
        if peak not in walk([reduction]):
            plain.append(reduction)
            continue
        parts = _parts(reduction.args[0], gap, peak)
        if parts is None:
            return None
        moved[reduction] = [
            (factor, intern("sum", term.dtype, (term, along)))
            for factor, term in parts
            if term is not const(0, term.dtype)
        ]
        pending += [source for _, source in moved[reduction]]
    return Group(plain, peak, gap, moved)


def _parts(term: Node, gap: Node, peak: Node) -> Parts | None:
    if peak not in walk([term]):
        return [("1", term)]
    if term is gap:
        return [("1", gap), ("d", const(1, gap.dtype))]
    if term.op == "exp" and term.args[0] is gap:
        return [("exp", term)]
    if term.op == "select" and term.args[0] is gap.equals(0):  # Nothing is at the new peak.
        return _parts(term.args[2], gap, peak)
    varying = [i for i, arg in enumerate(term.args) if peak in walk([arg])]
    zero = const(0, term.dtype)
    if term.op in ("add", "sub"):
        left, right = (_parts(arg, gap, peak) for arg in term.args)
        if left is None or right is None:
            return None
        signed = [(factor, -t if term.op == "sub" else t) for factor, t in right if t is not zero]
        return left + signed
    linear = {"mul": ([0], [1]), "div": ([0],), "select": ([1], [2])}.get(term.op, ())
    if varying not in linear or (term.op == "select" and term.args[3 - varying[0]] is not zero):
        return None
    (place,) = varying
    inner = _parts(term.args[place], gap, peak)
    return inner and [
        (factor, make(term.op, term.dtype, (*term.args[:place], t, *term.args[place + 1 :])))
        for factor, t in inner
    ]
