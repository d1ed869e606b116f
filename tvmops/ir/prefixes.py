"""Reductions over a prefix, a suffix or a band, which as written would take quadratic time."""

import itertools
from collections.abc import Iterator, Sequence

from tvmops.ir.axes import in_memory_order, rename, split_test
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import conjuncts, facts_of, parted, unmasked
from tvmops.ir.graph import (
    TRUE,
    Node,
    apply,
    axes_of,
    axis,
    cast,
    const,
    identity,
    in_range,
    loads,
    maximum,
    minimum,
    reduce,
    select,
    substitute,
    walk,
)
from tvmops.ir.indexing import canonical, linear, node_of, polynomial
from tvmops.ir.intervals import interval
from tvmops.ir.operations import INSIDE, MONOIDS, NONZERO, TIED
from tvmops.ir.scans import Scan, carries
from tvmops.runtime.dtypes import INDEX


def as_scan(reduction: Node, hold: Holder, combine: str | None = None) -> Node | None:
    """Return a read of the scan, if only a test `k <= t` of the term varies along some axis.

    `combine` takes the place of the reduction's own operation.
    """
    (body, along), nothing = reduction.args, identity(reduction)
    test, term = unmasked(body, nothing.data)
    same, test = split_test(test, along)
    for limit, end, reverse in _limits(test, along):
        rest, factor = substitute(select(test, term, nothing), facts_of([limit])), None
        if end.axes <= rest.axes and reduction.op == "sum":
            rest, factor, _ = parted(rest, frozenset([along]))
        if end.axes <= rest.axes:
            continue
        axes, size = in_memory_order(rest.axes | {along}, rest), along.extent
        # With a result's own axes, a map of the scan can share its loop.
        own = dict(zip(axes, axes_of(a.extent for a in axes), strict=True))
        op, rest = combine or MONOIDS[reduction.op].combine, rename(rest, own, hold)
        read = hold(_running(op, rest, nothing, [*own.values()], own[along], reverse).node())
        at, some = (maximum(end, 0), end < size) if reverse else (minimum(end, size - 1), end >= 0)
        plain = end.op == "axis" and end.extent is size
        back = {new: old for old, new in own.items()}
        read = rename(read, back | {own[along]: end if plain else apply(INSIDE, canonical(at))})
        read, counts = cast(read, body.dtype), same if plain else same & some & (size > 0)
        if factor is not None:  # A sum of no terms is 0, even beside an infinite factor.
            counts &= TRUE if test is limit else apply(NONZERO, read)
            read *= factor
        return select(counts, read, nothing)
    return None


def as_band(reduction: Node, loops: Sequence[Node]) -> Node | None:
    """Return the reduction over only a band, if two tests keep its axis near an index."""
    (body, along), nothing = reduction.args, identity(reduction)
    test, term = unmasked(body, nothing.data)
    limits = list(_limits(test, along))
    for (first, low, rising), (second, high, falling) in itertools.permutations(limits, 2):
        centre = node_of({m: k for m, k in polynomial(low).items() if any(a.axes for a in m)})
        ends = interval(centre, {a: (const(0), a.extent - 1) for a in centre.axes})
        gap = canonical(high - low)
        if not rising or falling or gap.axes or not ends or loads([low, high]):
            continue
        # Otherwise the axis may be a window already, and the tests its padding.
        if along.extent in walk([gap]) or all(a.extent is not along.extent for a in centre.axes):
            continue
        # However wide the band is, it need not reach past the axis from any centre.
        before = maximum(canonical(low - centre), -ends[1])
        after = minimum(canonical(high - centre), along.extent - 1 - ends[0])
        place = axis(maximum(after - before + 1, 0), loops)
        point = canonical(centre + before + place)
        rest = rename(
            substitute(select(test, term, nothing), facts_of([first, second])), {along: point}
        )
        return reduce(reduction.op, select(in_range(point, along.extent), rest, nothing), place)
    return None


def _limits(test: Node, along: Node) -> Iterator[tuple[Node, Node, bool]]:
    """Yield each test that cuts the axis, the last point that passes, and if a suffix does."""
    for limit in conjuncts(test):
        plain = limit.args[0] if limit.op == "not" else limit
        if plain.op not in ("lt", "le") or plain.args[0].dtype != INDEX:
            continue
        low, high = plain.args if plain is limit else plain.args[::-1]
        strict = (plain.op == "lt") == (plain is limit)
        step, rest = linear(high - low - int(strict), along) or (None, None)
        if step in (const(1), const(-1)) and rest is not None:
            yield limit, canonical(-rest) if step is const(1) else rest, step is const(1)


def _running(
    op: str, term: Node, nothing: Node, axes: list[Node], along: Node, reverse: bool
) -> Scan:
    if (
        op in ("mul", "logaddexp") and "float" in term.dtype
    ):  # Or errors would grow with the length.
        term, nothing = cast(term, "float64"), cast(nothing, "float64")
    if op not in TIED or "float" not in term.dtype:
        (old,) = carries(axes, [term.dtype])
        return Scan(along, reverse, (old,), (apply(op, old, term),), (nothing,))
    # Ties share the gradient alike, as in the reduction, so they are counted.
    old, ties = carries(axes, [term.dtype] * 2)
    count = select(old.equals(term), ties + 1, select(apply(op, old, term).equals(old), ties, 1))
    steps = apply(TIED[op], old, term, ties), count
    return Scan(along, reverse, (old, ties), steps, (nothing, const(0, term.dtype)))
