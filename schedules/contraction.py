"""Sorts a product's axes into batch, rows, columns and summed ones, by its factors' index maps.

Some changes of variables come first. Each makes a matrix product of what is one only piecewise.

- Groups: an axis that one factor reads as `o // n` becomes a batch of groups, and a place in each.
- Phases: a test `(h - r) % s == 0` leaves one term in `s`. For a given `h % s` those are evenly
  spaced in `r`, so `h % s` joins the batch, and `r` visits only them.
- Runs: where that stride is long, `h // s` joins the batch instead, and vectors run along `h % s`.
- Quotients: where it is `h` that is summed, the sum runs over `(h - r) // s` instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tvmops.ir.axes import rename
from tvmops.ir.factors import (
    conjuncts,
    divisibility,
    exactness,
    factors,
    is_for_zero,
    is_masked,
    sides,
    unnested,
)
from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Node,
    apply,
    argument,
    axis,
    ceil_div,
    const,
    in_range,
    intern,
    loads,
    maximum,
    minimum,
    rewriter,
    select,
    substitute,
    times,
    walk,
)
from tvmops.ir.indexing import canonical, has_unit_step, linear, with_canonical_indices
from tvmops.ir.nest import Nest, Store

# How a panel holds an element that its side's mask leaves out. Every other zero is packed as 0.0.
ABSENT = -0.0
LONG_STRIDE = 5  # From here on, a run fills enough of a vector.


@dataclass(frozen=True)
class Side:
    """The factors that make one operand. A term counts only where each side's `mask` holds."""

    value: Node
    mask: Node = TRUE

    @property
    def marked(self) -> Node:
        """The value as a panel holds it, where some side has a mask."""
        return select(self.mask, self.value + 0, ABSENT)

    @property
    def along(self) -> Node | None:
        """The axis whose points are neighbours in memory."""
        return contiguous(self.value)


@dataclass(frozen=True)
class Taps:
    """The points of `axis` at which `test` holds: `count` of them, `period` apart from `first`."""

    axis: Node
    phase: Node
    test: Node
    first: Node
    period: Node
    count: Node


@dataclass(frozen=True)
class Contraction:
    """Where `condition` holds, `total` is the sum of `term`, and `stores` are maps of it.

    Without `left` and `right`, no factor is shared between results, and all are columns. At some
    points of the batch an axis ends early, at its entry in `limits`.
    """

    term: Node
    total: Node
    stores: tuple[Store, ...]
    summed: tuple[Node, ...]
    columns: tuple[Node, ...]
    limits: Mapping[Node, Node]
    rows: tuple[Node, ...] = ()
    batch: tuple[Node, ...] = ()
    taps: tuple[Taps, ...] = ()
    condition: Node = TRUE
    left: Side | None = None
    right: Side | None = None

    @property
    def terms(self) -> Node:
        """How many there are in all the sums. Each tap counts in one phase of its stride."""
        axes = (*self.batch, *self.rows, *self.columns, *self.summed)
        phases = {taps.phase for taps in self.taps}
        return times(a.extent for a in axes if a not in phases)

    @property
    def masked(self) -> bool:
        return any(side and side.mask is not TRUE for side in (self.left, self.right))


def contraction(nest: Nest, runs: bool = False) -> Contraction:
    product = [node for node in walk(nest.values) if node.op == "sum"][-1]
    (term, summed), free = unnested(product), nest.stores[-1].axes
    total = intern("total", product.dtype, free)
    stores = (replace(s, value=substitute(s.value, {product: total})) for s in nest.stores)
    found = _with_positive_divisors(Contraction(term, total, tuple(stores), summed, free, {}))
    if runs:
        found = next(_runs(found), replace(found, condition=FALSE))
        if found.condition is FALSE:
            return found
    for split in _phases, _quotients, _groups:
        while changed := next(split(found), None):
            found = changed
    return _sorted(found)


def contiguous(root: Node) -> Node | None:
    """Return the axis that walks along the rows of the largest array that is read."""
    reads = [read for read in loads([root]) if read.args and read.args[-1].axes]
    if not reads:
        return None

    def gathers(read: Node) -> int:
        """Count the loads whose elements are far apart along this one's rows."""
        return sum(any(i.axes & read.args[-1].axes for i in other.args[:-1]) for other in reads)

    read = max(reads, key=lambda read: (len(read.axes), -gathers(read)))
    index, sizes = read.args[-1], {n for n in walk(read.data.shape[-1:]) if n.op == "argument"}

    def likelihood(along: Node) -> tuple[bool, int, float, int]:
        """Of a window's two axes, it is the one that grows with the array."""
        step, extent = (linear(index, along) or [const(0)])[0], along.extent
        forward = step.data > 0 if step.op == "const" else step.op != "sub"
        size = extent.data if extent.op == "const" else float("inf")
        grows = (extent is read.data.shape[-1]) + (not sizes.isdisjoint(walk([extent])))
        return forward, grows, size, len(walk([extent]))

    return max(sorted(index.axes, key=lambda along: along.order), key=likelihood)


def _with_positive_divisors(c: Contraction) -> Contraction:
    """A gradient has tests for other divisors, and one more sum for a divisor of 0."""
    divisors = [n.args[1] for n in walk([c.term]) if n.op in ("floordiv", "floormod") and n.axes]
    divisors += [a.extent.args[0].args[0] for a in c.summed if is_for_zero(a)]
    options = (by for by in divisors if not by.axes and by.op != "const" and not loads([by]))
    known: dict[Node, Node] = {}
    condition = TRUE
    for by in dict.fromkeys(options):
        known |= {by.equals(0): FALSE, by >= 0: TRUE, by > 0: TRUE}
        condition &= by > 0
    single = {a: const(0) for a in c.summed if substitute(a.extent, known) is const(1)}
    summed = tuple(a for a in c.summed if a not in single) or c.summed
    changed = rewriter(
        with_canonical_indices, {a: a for a in (*c.columns, *c.summed)} | known | single
    )
    return replace(c, term=changed(c.term), summed=summed, condition=condition)


def _quotients(c: Contraction) -> Iterator[Contraction]:
    tests = factors(c.term)
    for read in (factor for factor in tests if factor.op == "load"):
        for index, size in zip(read.args, read.data.shape, strict=True):
            if index.op != "floordiv" or index.args[1].axes or loads([index]):
                continue
            if (test := exactness(index, tests)) is None:
                continue
            for own in (a for a in c.summed if a not in c.limits):
                step, rest = linear(index.args[0], own) or (None, None)
                if step is const(1) and rest is not None:
                    new = axis(size, [*c.batch, *c.columns, *c.summed])
                    point = canonical(new * index.args[1] - rest)
                    term = rename(c.term, {test: TRUE, index: new, own: point})
                    term = select(in_range(point, own.extent), term, 0)
                    summed = tuple(new if a is own else a for a in c.summed)
                    positive = c.condition & (index.args[1] > 0)
                    yield replace(c, term=term, summed=summed, condition=positive)


def _strided(c: Contraction) -> Iterator[tuple[Node, Node, Node, Node]]:
    """Yield the index and the stride of each test `(h - r) % s == 0`, with its `h` and `r`."""
    for test in factors(c.term):
        if not (found := divisibility(test)):
            continue
        index, stride = found
        own, tap = ([a for a in axes if a in index.axes] for axes in (c.columns, c.summed))
        if stride.axes or loads([test]) or index.axes != {*own[:1], *tap[:1]} - c.limits.keys():
            continue
        if not own or not tap:
            continue
        if not linear(index, tap[0]) or not has_unit_step(index, own[0]):
            continue
        yield index, stride, own[0], tap[0]


def _runs(c: Contraction) -> Iterator[Contraction]:
    """With two sides, a product has other axes to tile."""
    for index, stride, own, tap in () if sides(c.term, c.columns) else _strided(c):
        offset = canonical(index - own + tap)
        if own is not c.columns[-1] or offset.axes:
            continue
        split, _, inner = _split(c, own, stride, keep_outer=False)
        most, least = (
            apply("floordiv", offset + x, stride) for x in (stride - 1, stride - tap.extent)
        )
        back = axis(maximum(most - least + 1, 0), [*split.batch, *split.columns, *split.summed])
        rest, quotient = canonical(inner + offset - tap), most - back
        point = canonical(inner + offset - quotient * stride)
        known = {
            apply("floormod", rest, stride).equals(0): TRUE,
            apply("floordiv", rest, stride): quotient,
        }
        term = select(in_range(point, tap.extent), rename(split.term, known | {tap: point}), 0)
        summed = tuple(back if a is tap else a for a in c.summed)
        yield replace(
            split, term=term, summed=summed, condition=split.condition & (stride >= LONG_STRIDE)
        )


def _phases(c: Contraction) -> Iterator[Contraction]:
    for index, stride, own, tap in _strided(c):
        split, phase, _ = _split(c, own, stride, keep_outer=True)
        test = apply("floormod", canonical(substitute(index, {own: phase})), stride).equals(0)
        names = (f"@{name}{len(c.taps)}" for name in ("first", "period", "count"))
        taps = Taps(tap, phase, test, *map(argument, names))
        term = rename(split.term, {test: TRUE, taps.axis: taps.first + taps.axis * taps.period})
        limits = {**split.limits, taps.axis: taps.count}
        yield replace(split, term=term, taps=(*c.taps, taps), limits=limits)


def _groups(c: Contraction) -> Iterator[Contraction]:
    before = sides(c.term, c.columns)
    for node in walk([c.term]):
        if node.op != "floordiv" or node.args[1].axes or loads([node]) or node.args[0] in c.limits:
            continue
        if node.args[0] in (before.batch if before else c.columns):
            split, _, inner = _split(c, node.args[0], node.args[1], keep_outer=False)
            if (after := sides(split.term, split.columns)) and inner not in after.batch:
                yield split


def _split(c: Contraction, own: Node, by: Node, keep_outer: bool) -> tuple[Contraction, Node, Node]:
    """Write an axis as `outer * by + inner`. Return also the part for the batch, and the other."""
    taken, run = [*c.batch, *c.columns, *c.summed], maximum(minimum(by, own.extent), 1)
    outer = axis(ceil_div(own.extent, run), taken)
    inner = axis(run, [*taken, outer])
    fixed, kept = (inner, outer) if keep_outer else (outer, inner)
    left = minimum(own.extent - outer * run, run)
    limit = ceil_div(own.extent - inner, run) if keep_outer else left

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in ("floordiv", "floormod") or args[1] is not by:
            return with_canonical_indices(node, args)
        step, rest = linear(args[0], outer) or (None, None)
        if step is not canonical(by) or rest is None:
            return None
        if node.op == "floormod":
            return inner if rest is inner else apply("floormod", rest, by)
        return outer if rest is inner else outer + apply("floordiv", rest, by)

    changed = rewriter(rule, {a: a for a in taken} | {own: outer * by + inner})
    stores = (Store(s.buffer, tuple(map(changed, s.axes)), changed(s.value)) for s in c.stores)
    split = replace(
        c,
        term=changed(c.term),
        total=changed(c.total),
        stores=tuple(stores),
        columns=tuple(kept if a is own else a for a in c.columns),
        batch=(*c.batch, fixed),
        limits={**c.limits, kept: limit},
        condition=c.condition & (by > 0),
    )
    return split, fixed, kept


def _sorted(c: Contraction) -> Contraction:
    found = sides(c.term, c.columns)
    if found is None:
        along = contiguous(c.term)
        return replace(c, columns=_last(c.columns, along), summed=_last(c.summed, along))
    rows, columns = found.rows, found.columns
    left, right = operands(c.term, frozenset(rows), frozenset(columns))
    # The right is transposed if it runs along the sum, which is better done to the smaller array.
    if right.along in c.summed and _has_window(right) and not _has_window(left):
        left, right, rows, columns = right, left, columns, rows
    return replace(
        c,
        batch=(*c.batch, *found.batch),
        rows=_last(rows, left.along),
        columns=columns,
        summed=_last(_last(c.summed, right.along), left.along),
        left=left,
        right=right,
    )


def _last(axes: Sequence[Node], along: Node | None) -> tuple[Node, ...]:
    return tuple(sorted(axes, key=lambda a: a is along))


def _has_window(side: Side) -> bool:
    return any(len(read.args[-1].axes) > 1 for read in loads([side.value]) if read.args)


def operands(node: Node, rows: frozenset[Node], columns: frozenset[Node]) -> tuple[Side, Side]:
    """Split a term in two. The left takes every factor that does not vary along the columns."""
    one = Side(const(1, node.dtype))
    if node.axes.isdisjoint(columns):
        return Side(node), one
    if node.axes.isdisjoint(rows):
        return one, Side(node)
    if is_masked(node):
        left, right = operands(node.args[1], rows, columns)
        for test in conjuncts(node.args[0]):
            if test.axes.isdisjoint(columns):
                left = replace(left, mask=left.mask & test)
            else:
                right = replace(right, mask=right.mask & test)
        return left, right
    pairs = zip(*(operands(arg, rows, columns) for arg in node.args), strict=True)
    left, right = (Side(apply(node.op, a.value, b.value), a.mask & b.mask) for a, b in pairs)
    return left, right
