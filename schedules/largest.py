"""Top-k of a row by a heap, for both targets. Its root is the least of those that are kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Buffer, Node, apply, const, load, select
from tvmops.ir.nest import Nest, Store
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.emitter import Emitter, Variable

Entry = Sequence[Node]  # A value, and its index.


def _below(a: Entry, b: Entry) -> Node:
    """NaN is the largest, and of equal values the later is the lesser."""
    (x, i), (y, j) = a, b
    if "float" not in x.dtype:
        return (x < y) | (x.equals(y) & (i > j))
    a_nan, b_nan = apply("isnan", x), apply("isnan", y)
    return (x < y) | (b_nan & ~a_nan) | ((x.equals(y) | (a_nan & b_nan)) & (i > j))


@dataclass(frozen=True)
class Heap:
    """`arrays` hold the values and the indices, with a row for each owner."""

    store: Store
    arrays: tuple[Buffer, Buffer]

    @staticmethod
    def of(nest: Nest, owners: Node) -> "Heap":
        (store,) = nest.stores
        shape = owners, store.axes[-1].extent
        kinds = store.value.args[0].dtype, INDEX
        values, indices = (
            Buffer("@heap", kind, shape, temporary=True, scratch=True) for kind in kinds
        )
        return Heap(store, (values, indices))

    @property
    def term(self) -> Node:
        return self.store.value.args[0]

    @property
    def along(self) -> Node:
        return self.store.value.args[1]

    @property
    def k(self) -> Node:
        return self.store.axes[-1].extent

    def get(self, emit: Emitter, owner: Node, place: Node) -> list[Node]:
        now = emit.adopt(emit.expr(place), INDEX)  # A load is kept for as long as its index is.
        found = [load(array, (owner, now)) for array in self.arrays]
        for node in found:
            emit.value(node)
        return found

    def _put(self, emit: Emitter, owner: Node, place: Node, entry: Entry) -> None:
        for array, value in zip(self.arrays, entry, strict=True):
            emit.store(Store(array, (owner, place), value))

    def _sink(self, emit: Emitter, owner: Node, start: Node, size: Node, entry: Entry) -> None:
        """Put an entry at `start`, or below it."""
        place, end = Variable(emit, start), Variable(emit, size)
        with emit.repeat(lambda: 2 * place.get() + 1 < end.get()):
            at = place.get()
            left, right = 2 * at + 1, select(2 * at + 2 < size, 2 * at + 2, 2 * at + 1)
            a, b = (self.get(emit, owner, child) for child in (left, right))
            lesser = [
                select(_below(b, a), y, x) for x, y in zip((*a, left), (*b, right), strict=True)
            ]
            sinks = _below(lesser[:2], entry)
            self._put(emit, owner, at, lesser[:2])
            place.set(select(sinks, lesser[2], at))
            end.set(select(sinks, size, 0))
        self._put(emit, owner, place.get(), entry)

    def begin(self, emit: Emitter, owner: Node) -> None:
        """Make a heap of the row's first k elements."""
        with emit.loop(self.k) as turn:
            emit.bind(self.along, place := self.k - 1 - turn)
            self._sink(emit, owner, place, self.k, (self.term, place))

    def offer(self, emit: Emitter, owner: Node, start: Node, count: Node) -> None:
        with emit.loop(count) as turn:
            emit.bind(self.along, start + turn)
            entry = self.term, self.along
            with emit.when(_below(self.get(emit, owner, const(0)), entry)):
                self._sink(emit, owner, const(0), self.k, entry)

    def finish(self, emit: Emitter, owner: Node) -> None:
        """Take the least out, into the last place that is left."""
        with emit.loop(self.k) as turn:
            emit.bind(self.store.axes[-1], place := self.k - 1 - turn)
            emit.store(
                Store(self.store.buffer, self.store.axes, self.get(emit, owner, const(0))[1])
            )
            self._sink(emit, owner, const(0), place, self.get(emit, owner, place))
