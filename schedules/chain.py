"""Takes a chain apart, for any target: its tables, its consumers, and the tests that mask them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.axes import either
from tvmops.ir.factors import conjuncts, unmasked
from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Node,
    apply,
    const,
    identity,
    intern,
    load,
    loads,
    select,
    substitute,
    walk,
)
from tvmops.ir.nest import TABLE, Nest, Pairs, Store
from tvmops.ir.operations import SCATTER
from tvmops.passes.chains import adds, parts_of, width_of
from tvmops.passes.online import Corrections, corrections

TILE = "tile"  # A leaf that stands for a table's element. A rule binds it.


@dataclass(frozen=True)
class Consumer:
    """A reduction or scatter. One with no `store` only serves the online rewrite."""

    total: Node
    pairs: Pairs
    store: Store | None = None

    @property
    def term(self) -> Node:
        return parts_of(self.total)[0]

    @property
    def kept(self) -> Node | None:
        """The axis of the pair that it does not reduce. A scatter has none."""
        summed = parts_of(self.total)[1]
        pair = self.pairs.outer, self.pairs.inner
        return next(a for a in pair if a not in summed) if summed else None

    @property
    def width(self) -> Node | None:
        return width_of(self.store.axes, self.pairs) if self.store else None

    @property
    def adds(self) -> bool:
        return adds(self.total, self.pairs)

    @property
    def indices(self) -> tuple[Node, ...]:
        assert self.store
        return self.total.args[1:] if self.total.op == SCATTER else self.store.axes

    @property
    def guard(self) -> Node:
        """A test outside which its terms change nothing. It needs no table."""
        term = self.term.args[0] if self.term.op == "cast" else self.term
        absent = identity(self.total).data if self.total.is_reduction else 0
        return _relaxed(unmasked(term, absent)[0], self.pairs)

    def written(self, value: Node) -> Store:
        """Return the store of its value, or of some terms' if it `adds`."""
        assert self.store
        buffer, indices = self.store.buffer, self.indices
        return Store(buffer, indices, load(buffer, indices) + value if self.adds else value)


def _relaxed(test: Node, pairs: Pairs) -> Node:
    if test.axes <= set(pairs.axes) and not needs_tiles(test):
        return test
    if test.op in ("and", "or"):
        return apply(test.op, *(_relaxed(arg, pairs) for arg in test.args))
    return TRUE


def needs_tiles(root: Node) -> bool:
    return any(node.op == TILE for node in walk([root]))


@dataclass(frozen=True)
class Chain:
    """`tables` has the reduction behind each `TILE`. `counts` has each online sum's live terms."""

    pairs: Pairs
    tables: Mapping[Node, Node]
    consumers: tuple[Consumer, ...]
    online: Corrections
    counts: Mapping[Node, Node]

    @property
    def peaks(self) -> list[Node]:
        return list(self.online.gaps)

    @property
    def live(self) -> Node:
        """The test outside which a pair changes nothing."""
        return either(consumer.guard for consumer in self.consumers)

    @property
    def index_tests(self) -> list[Node]:
        """The parts of the guards that read no data along the pairs."""
        found = (part for c in self.consumers for part in _index_tests(c.guard, self.pairs))
        tests = list(dict.fromkeys(found))
        return tests if any(test.axes & set(self.pairs.axes[-2:]) for test in tests) else []

    def finished(self, total: Node, values: Mapping[Node, Node]) -> Node:
        """Return a reduction's value from the running ones. Below a peak of -inf, a gap is NaN."""
        if total not in self.counts:
            return values[total]
        below = (values[peak].equals(-math.inf) for peak in self.peaks if peak in walk([total]))
        count = values.get(self.counts[total], self.pairs.inner.extent)
        return select(either(below) & (count > 0), math.nan, values[total])

    def shared(self, along: Node, consumers: Sequence[Consumer] | None = None) -> Node:
        """Return the test that two points of an axis may add into the same element."""
        adding = (c for c in (self.consumers if consumers is None else consumers) if c.adds)
        return either(~either(_is(index, along) for index in c.indices) for c in adding)


def _is(index: Node, along: Node) -> Node:
    """Return the test that an index is the axis itself. A clamp makes a size of 1 broadcast."""
    if index.op == "min" and index.args[0] is along and not loads(index.args[1:]):
        return FALSE if index.args[1].axes else index.args[1] >= along.extent - 1
    return TRUE if index is along else FALSE


def _index_tests(test: Node, pairs: Pairs) -> Iterator[Node]:
    if all(read.axes.isdisjoint(pairs.axes[-2:]) for read in loads([test])):
        yield from (part for part in conjuncts(test) if part is not TRUE)
    elif test.op in ("and", "or"):
        for arg in test.args:
            yield from _index_tests(arg, pairs)


def chain(nest: Nest) -> Chain:
    assert nest.pairs
    pairs, marked = nest.pairs, [node for node in walk(nest.values) if node.op == TABLE]
    leaves = {
        n: intern(TILE, n.dtype, tuple(a for a in pairs.axes if a in n.axes), place)
        for place, n in enumerate(marked)
    }
    consumers = [Consumer(substitute(s.value, leaves), pairs, s) for s in nest.stores]
    totals = [consumer.total for consumer in consumers]
    peaks = [node for node in walk(consumer.term for consumer in consumers) if node.is_reduction]
    online = corrections(peaks, [t for t in totals if not set(walk(t.args)).isdisjoint(peaks)])
    assert online
    counts = {}
    for consumer in (c for c in consumers if c.total in online.moved):
        term = select(consumer.guard, const(1, consumer.total.dtype), 0)
        counts[consumer.total] = intern("sum", term.dtype, (term, pairs.inner))
    guarded = (count for count in counts.values() if count.args[0].op != "const")
    more = dict.fromkeys([*peaks, *online.plain, *online.moved, *guarded])
    consumers += [Consumer(total, pairs) for total in more if total not in totals]
    tables = {leaf: node.args[0] for node, leaf in leaves.items()}
    return Chain(pairs, tables, tuple(consumers), online, counts)
