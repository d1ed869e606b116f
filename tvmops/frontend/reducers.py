"""Reads TE's reductions: the usual ones as monoids, and any other as the last state of a scan."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tvmops.errors import UnsupportedError
from tvmops.frontend import arithmetic
from tvmops.frontend.recording import marked
from tvmops.ir import graph
from tvmops.ir.axes import rename
from tvmops.ir.cutting import Holder
from tvmops.ir.graph import Node, apply, cast, const, reduce, select, times
from tvmops.ir.indexing import canonical, unravelled
from tvmops.ir.operations import MONOIDS
from tvmops.ir.prefixes import as_scan
from tvmops.ir.scans import Scan, carries
from tvmops.ir.widths import greatest
from tvmops.runtime.dtypes import BOOL, INDEX

Bindings = Mapping[Any, Node]
_FAR = 65504  # The largest float16, and so the least that a type's limit can be.
# TE's combining operation, with the monoid and a test of the identity.
_KNOWN: dict[str, tuple[str, Callable[[float], bool]]] = {
    "Add": ("sum", lambda start: start == 0),
    "Mul": ("prod", lambda start: start == 1),
    "Max": ("amax", lambda start: start <= -_FAR),
    "Min": ("amin", lambda start: start >= _FAR),
    "Or": ("amax", lambda start: start == 0),
    "And": ("amin", lambda start: start == 1),
}
_NO_INDEX = 2**63 - 1


class Reduction:
    """One `Reduce` of TE. `read` converts an expression, and `size` a size that has no index."""

    def __init__(
        self,
        expr: Any,
        bound: Bindings,
        read: Callable[[Any, Bindings], Node],
        size: Callable[[Node], Node],
        hold: Holder,
        real: str,
    ) -> None:
        self._expr, self._bound, self._read, self._hold, self._real = expr, bound, read, hold, real
        self._kept, self._inner = list(bound.values()), dict(bound)
        self._axes: list[Node] = []
        self._starts: list[Node] = []
        self._test = graph.TRUE
        for reduced in expr.axis:
            extent = arithmetic.unwrapped(read(reduced.dom.extent, self._inner), whole=True)
            extent = canonical(extent) if extent.axes else extent
            most = greatest(extent) if extent.axes else extent
            if most is None:
                raise UnsupportedError(
                    "the extent of a reduction depends on the data, and so has no bound. Give it "
                    "one with te.min(extent, size), or add up the terms with te.scatter."
                )
            self._axes.append(along := graph.axis(size(most), {*self._kept, *self._axes}))
            self._starts.append(arithmetic.unwrapped(read(reduced.dom.min, self._inner)))
            self._test &= along < extent if extent.axes else graph.TRUE
            self._inner[reduced.var] = self._starts[-1] + along
            self._from_zero(reduced.var, extent, size)
        self._test &= read(expr.condition, self._inner)

    def _from_zero(self, variable: Any, extent: Node, size: Callable[[Node], Node]) -> None:
        """Make tests of a range that is a suffix or a band, for the pass that takes those."""
        start, end = self._starts[-1], canonical(self._starts[-1] + extent)
        lows, highs = (x.args if x.op == op else (x,) for x, op in ((start, "max"), (end, "min")))
        band = any(low.axes and not canonical(high - low).axes for low in lows for high in highs)
        suits = not end.axes or (band and start.op == "max")
        if len(self._expr.axis) > 1 or not (start.axes and suits and graph.is_natural(start)):
            return
        if not graph.loads([start, end]) and (most := greatest(end)) is not None:
            self._axes = [along := graph.axis(size(canonical(most)), self._kept)]
            tests = *(low <= along for low in lows), *(along < x for x in highs if x is not most)
            self._test, self._starts = functools.reduce(operator.and_, tests), [const(0)]
            self._inner[variable] = along

    def value(self, slot: int) -> Node:
        expr, combiner = self._expr, self._expr.combiner
        step, start = combiner.result[0], getattr(combiner.identity_element[0], "value", math.nan)
        op, is_identity = _KNOWN.get(type(step).__name__, ("", lambda _: False))
        plain = is_identity(start) and {step.a, step.b} == {combiner.lhs[0], combiner.rhs[0]}
        if len(expr.source) > 1 or not plain:
            return self._folded(slot)
        name, (source,) = marked(expr.source[0]) or ("", [expr.source[0]])
        if name not in ("argmax", "argmin", "logsumexp"):
            name, source = "", expr.source[0]
        term = self._read(source, self._inner)
        term = cast(term, INDEX) if term.dtype == BOOL else term
        if name:
            return (
                self._logsumexp(term) if name == "logsumexp" else self._index(f"a{name[3:]}", term)
            )
        value = self._reduced(op, term)
        for initial in expr.init:
            combine = MONOIDS[op].combine.title()
            value = arithmetic.applied(
                combine, [self._read(initial, self._bound), value], self._real
            )
        return value > 0 if str(expr.ty.dtype) == BOOL and op in ("amax", "amin") else value

    def _masked(self, op: str, term: Node) -> Node:
        return select(
            self._test, term, graph.identity(graph.intern(op, term.dtype, (term, self._axes[0])))
        )

    def _reduced(self, op: str, term: Node) -> Node:
        value = self._masked(op, term)
        varying = value.axes  # A sum along any other axis is a product, and goes inside.
        for along in sorted(self._axes, key=lambda axis: axis not in varying)[::-1]:
            value = reduce(op, value, along)
        return value

    def _index(self, op: str, term: Node) -> Node:
        """NaN beats every number. Several axes count in row-major order, and no term gives -1."""
        number = const(0)
        for along, start in zip(self._axes, self._starts, strict=True):
            number = number * along.extent + (along + start if len(self._axes) == 1 else along)
        wins = term.equals(self._reduced(op, term))
        wins = wins | apply("isnan", term) if "float" in term.dtype else wins
        first = self._reduced("amin", select(wins, number, _NO_INDEX))
        return select(first.equals(_NO_INDEX), -1, first)

    def _logsumexp(self, term: Node) -> Node:
        term = term if "float" in term.dtype else cast(term, self._real)
        peak = self._reduced("amax", term)
        if len(self._axes) == 1 and (running := as_scan(peak, self._hold, "logaddexp")) is not None:
            return running
        value = peak + apply(
            "log", self._reduced("sum", apply("exp", self._masked("amax", term) - peak))
        )
        for end in -math.inf, math.inf:
            value = select(peak.equals(end), end, value)
        return value

    def _folded(self, slot: int) -> Node:
        expr, combiner = self._expr, self._expr.combiner
        sizes = [own.extent for own in self._axes]
        along = graph.axis(times(sizes), self._kept)
        flat = dict(zip(self._axes, unravelled(along, sizes), strict=True))
        terms = [rename(self._read(source, self._inner), flat) for source in expr.source]
        # One term after another, float32 would lose digits along a long axis.
        dtypes = ["float64" if "float" in term.dtype else INDEX for term in terms]
        old = carries([*self._kept, along], dtypes)
        wide = (x if x.dtype == BOOL else cast(x, to) for x, to in zip(terms, dtypes, strict=True))
        operands = dict(zip(combiner.rhs, wide, strict=True))
        for variable, state, term in zip(combiner.lhs, old, terms, strict=True):
            operands[variable] = state > 0 if term.dtype == BOOL else state
        new = (
            cast(self._read(step, operands), x.dtype)
            for step, x in zip(combiner.result, old, strict=True)
        )
        steps = (select(rename(self._test, flat), a, b) for a, b in zip(new, old, strict=True))
        starts = zip(expr.init or combiner.identity_element, old, strict=True)
        inits = (cast(_unlimited(self._read(start, self._bound)), x.dtype) for start, x in starts)
        value = self._hold(Scan(along, False, old, tuple(steps), tuple(inits)).node(slot, "final"))
        return value > 0 if terms[slot].dtype == BOOL else cast(value, terms[slot].dtype)


def _unlimited(start: Node) -> Node:
    """TE's lowest and highest floats are finite, but stand for infinities."""
    far = start.op == "const" and "float" in start.dtype and abs(start.data) >= 3e38
    return const(math.copysign(math.inf, start.data), start.dtype) if far else start
