"""What both targets' rules for a scatter share. Each element's terms are added in a fixed order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Node, const, load
from tvmops.ir.nest import Nest, Store
from tvmops.schedules.emitter import Emitter
from tvmops.schedules.memory import in_bounds


@dataclass(frozen=True)
class Scatter:
    """`update` adds one term. Different points of the axes that are `apart` never meet."""

    update: Store
    apart: tuple[Node, ...]
    in_order: tuple[Node, ...]

    @staticmethod
    def of(nest: Nest) -> "Scatter":
        (store,) = nest.stores
        term, indices = store.value.args[0], store.value.args[1:]
        return Scatter(
            Store(store.buffer, indices, load(store.buffer, indices) + term),
            tuple(axis for axis in store.axes if axis in indices),
            tuple(axis for axis in store.axes if axis not in indices),
        )

    def each_term(self, emit: Emitter, body: Callable[[], None], loops: int = 0) -> None:
        """Loop over the axes that go in order."""
        if loops == len(self.in_order):
            body()
            return
        with emit.loop(self.in_order[loops].extent) as point:
            emit.bind(self.in_order[loops], point)
            self.each_term(emit, body, loops + 1)

    def add(self, emit: Emitter) -> None:
        """An index is out of range only where its branch is not taken."""
        with emit.when(in_bounds(self.update.buffer, self.update.axes)):
            emit.store(self.update)


def points(axes: Sequence[Node]) -> Node:
    count = const(1)
    for axis in axes:
        count *= axis.extent
    return count


def enter(emit: Emitter, axes: Sequence[Node], number: Node) -> None:
    """Go to the point with this number, where the last axis moves fastest."""
    for axis in reversed(axes):
        emit.bind(axis, number % axis.extent)
        number //= axis.extent
