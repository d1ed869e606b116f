"""The one loop that every CPU rule is built from: along an axis, reducing as it goes."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvmops.ir.axes import either
from tvmops.ir.graph import Node, apply, bits_as, ceil_div, const, identity, minimum, select, walk
from tvmops.ir.nest import Store
from tvmops.ir.operations import MONOIDS
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.math_series import FORMATS
from tvmops.schedules.cpu.ramps import Ramps
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.versions import versions
from tvmops.schedules.emitter import Variable

# Terms added plainly before their sum joins a compensated one. This bounds a sum's relative
# error near 32 roundings, at any length, and costs almost nothing.
BLOCK = 32


@dataclass(frozen=True)
class Sweep:
    """How to walk an axis.

    With `overlap`, the axis has at least `lanes` points, and what is left over takes vectors
    too. Without it, that takes scalars. A `short` axis needs no compensated sums.
    """

    lanes: int = 1
    unroll: int = 1
    overlap: bool = False
    short: bool = False


class Running:
    """The value of a reduction so far."""

    def __init__(self, emit: CpuEmitter, reduction: Node, lanes: int) -> None:
        self.step = MONOIDS[reduction.op].combine
        self._emit, self._lanes = emit, lanes
        self._value = Variable(emit, identity(reduction), lanes)

    def add(self, term: Node) -> None:
        self._update(self._value, self.step, term)

    def get(self) -> Node:
        return self._value.get()

    def _update(self, variable: Variable, op: str, term: Node) -> None:
        variable.set(apply(op, self._emit.fold(op, term, self._lanes), variable.get()))


class _Extreme(Running):
    """A maximum or minimum. Noting NaN on the side takes fewer instructions than passing it on."""

    def __init__(self, emit: CpuEmitter, reduction: Node, lanes: int) -> None:
        super().__init__(emit, reduction, lanes)
        self._saw_nan = Variable(emit, const(0, FORMATS[reduction.dtype].integer), lanes)

    def add(self, term: Node) -> None:
        self._update(self._value, "greater" if self.step == "max" else "lesser", term)
        parts = [apply("isnan", part) for part in self._emit.split(term, self._lanes)]
        flags = self._saw_nan.get()
        self._saw_nan.set(
            flags | select(functools.reduce(operator.or_, parts), const(-1, flags.dtype), 0)
        )

    def get(self) -> Node:
        value, flags = self._value.get(), self._saw_nan.get()
        return bits_as(bits_as(value, flags.dtype) | flags, value.dtype)  # All ones is a NaN.


def running(emit: CpuEmitter, reduction: Node, lanes: int) -> Running:
    extreme = reduction.op in ("amax", "amin") and "float" in reduction.dtype
    return (_Extreme if extreme else Running)(emit, reduction, lanes)


class _CompensatedSum(Running):
    """A sum that also adds up what each addition rounds away."""

    def __init__(self, emit: CpuEmitter, reduction: Node, lanes: int) -> None:
        super().__init__(emit, reduction, lanes)
        self._lost = Variable(emit, identity(reduction), lanes)

    def add(self, term: Node) -> None:
        old = self._value.get()
        new = old + term
        taken = new - old
        self._lost.set(self._lost.get() + ((old - (new - taken)) + (term - taken)))
        self._value.set(new)

    def get(self) -> Node:
        lost = self._lost.get()  # NaN once the sum is infinite.
        return self._value.get() + select(apply("isnan", lost), 0, lost)


def sweep(
    emit: CpuEmitter,
    axis: Node,
    how: Sweep,
    reductions: Sequence[Node] = (),
    visit: Callable[[Span], None] = lambda span: None,
    bounds: tuple[Node, Node] | None = None,
    stores: Sequence[Store] = (),
) -> None:
    """Walk `axis`, or the part within `bounds`, and bind each reduction to its value over it.

    At each point `visit` emits whatever else happens there, then `stores` are written, and then the
    reductions take their terms. Those are worked out first, since a store may overwrite an input.
    """
    begin, end = bounds or (const(0), axis.extent)
    width = how.lanes * how.unroll
    lanes = emit.span.lanes if emit.span else how.lanes
    count = (end - begin) // width
    rest, terms = begin + count * width, [reduction.args[0] for reduction in reductions]

    def step(span: Span, into: Sequence[Running]) -> None:
        roots = [*terms, *(store.value for store in stores)]
        whole = span.lanes > 1 and span.stale is None
        found = versions(roots, Ramps(axis, span.start, span.lanes), emit) if whole else []
        for node in walk(roots, emit) if found else ():  # What need not wait for the tests.
            if axis not in node.axes and "float" in node.dtype:
                emit.value(node)
        for runs, facts in [*found, (~either(runs for runs, _ in found), {})]:
            with emit.when(runs):
                emit.enter(span)
                emit.assume(facts)
                work(span, into)

    def work(span: Span, into: Sequence[Running]) -> None:
        visit(span)
        for term in terms if stores else ():
            emit.value(term)
        emit.store(*stores)
        for reduction, total in zip(reductions, into, strict=True):
            total.add(select(span.fresh(), reduction.args[0], identity(reduction)))

    exact = [not how.short and r.op == "sum" and "float" in r.dtype for r in reductions]
    totals = [
        (_CompensatedSum if wanted else running)(emit, reduction, lanes)
        for reduction, wanted in zip(reductions, exact, strict=True)
    ]
    if any(exact):
        with emit.loop(ceil_div(count, BLOCK), "block") as block:
            parts = [running(emit, reduction, lanes) for reduction in reductions]
            with emit.loop(minimum(count - block * BLOCK, BLOCK)) as i:
                step(Span(axis, begin + (block * BLOCK + i) * width, width), parts)
            for total, part in zip(totals, parts, strict=True):
                total.add(part.get())
    else:
        with emit.loop(count) as i:
            step(Span(axis, begin + i * width, width), totals)

    if width > 1:
        tail_lanes = how.lanes if how.overlap else 1
        tails = [running(emit, reduction, tail_lanes) for reduction in reductions]
        with emit.loop(ceil_div(end - rest, tail_lanes), "tail") as i:
            step(stepping_back(axis, rest + i * tail_lanes, end, tail_lanes), tails)
        for reduction, total, tail in zip(reductions, totals, tails, strict=True):
            both = apply(total.step, emit.fold(total.step, total.get(), tail_lanes), tail.get())
            emit.bind(reduction, emit.fold(total.step, both))
    else:
        for reduction, total in zip(reductions, totals, strict=True):
            emit.bind(reduction, total.get())


def stepping_back(axis: Node, start: Node, end: Node, lanes: int) -> Span:
    """Return the span at `start`, moved back if it would pass `end`."""
    if lanes == 1:
        return Span(axis, start, 1)
    moved = minimum(start, end - lanes)
    return Span(axis, moved, lanes, start - moved)


@contextmanager
def vectors_of_task(
    emit: CpuEmitter, axis: Node, task: Node, count: Node, lanes: int
) -> Iterator[Span]:
    """Yield the span of task number `task`, out of `count // lanes` that cover `count` points.

    The last task also takes what is left over, so that no two threads write the same point.
    """
    left = count - task * lanes
    with emit.loop(select((left > lanes) & (left < 2 * lanes), 2, 1), "vector") as i:
        yield stepping_back(axis, (task + i) * lanes, count, lanes)
