"""Makes a scan of a reduction over a prefix or a suffix, which would take quadratic time."""

from collections.abc import Iterator

from tvmops.ir.axes import in_memory_order, rename
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import conjuncts, facts_of, unmasked
from tvmops.ir.graph import (
    Node,
    apply,
    axes_of,
    const,
    identity,
    maximum,
    minimum,
    select,
    substitute,
)
from tvmops.ir.indexing import canonical, linear
from tvmops.ir.operations import INSIDE, MONOIDS, TIED
from tvmops.ir.scans import Scan, carries
from tvmops.runtime.dtypes import INDEX


def as_scan(reduction: Node, hold: Holder, combine: str | None = None) -> Node | None:
    """Return a read of the scan, if only a test `k <= t` of the term varies along some axis.

    `combine` takes the place of the reduction's own operation.
    """
    (body, along), nothing = reduction.args, identity(reduction)
    test, term = unmasked(body, nothing.data)
    for limit, end, reverse in _limits(test, along):
        rest = substitute(select(test, term, nothing), facts_of([limit]))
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
        return read if plain else select(some & (size > 0), read, nothing)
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
    if op not in TIED or "float" not in term.dtype:
        (old,) = carries(axes, [term.dtype])
        return Scan(along, reverse, (old,), (apply(op, old, term),), (nothing,))
    # Ties share the gradient alike, as in the reduction, so they are counted.
    old, ties = carries(axes, [term.dtype] * 2)
    count = select(old.equals(term), ties + 1, select(apply(op, old, term).equals(old), ties, 1))
    steps = apply(TIED[op], old, term, ties), count
    return Scan(along, reverse, (old, ties), steps, (nothing, const(0, term.dtype)))
