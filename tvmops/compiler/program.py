"""One variant of an operator as a list of stores, and its division into loop nests."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tvmops.compiler.graph import Buffer, Node, Store, load, make, reduce, walk

FAULTS = "@faults"  # The temporary that counts bad values.


@dataclass(frozen=True)
class Program:
    """What a kernel computes, and the names of its arguments in order."""

    slots: tuple[str, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Nest:
    """Stores that can share their outermost loop.

    A reduction in a nest varies along exactly the loops around it, so none is computed twice.
    Stores without axes are either all reductions along one axis, or hold no reduction.
    """

    stores: tuple[Store, ...]

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]


def temporary(name: str, axes: tuple[Node, ...], value: Node) -> Store:
    """Return a store of `value` into new working memory."""
    shape = tuple(axis.extent for axis in axes)
    return Store(Buffer(name, value.dtype, shape, temporary=True), axes, value)


def nests(program: Program) -> list[Nest]:
    """Return nests that compute the program when they run in order."""
    cutter = _Cutter()
    for store in program.stores:
        cutter.add(store)
    pending, ordered = cutter.stores, []
    while pending:
        unwritten = {store.buffer for store in pending}
        ready = [store for store in pending if not unwritten & _reads([store.value])]
        # Temporaries without axes go first: they are cheap, they find bad values before a
        # result is written, and the stores that wait for them can then share a pass.
        early = [store for store in ready if not store.axes and store.buffer.temporary]
        first = (early or [store for store in ready if store.axes] or ready)[0]
        group = [store for store in ready if _outer_loop(store) == _outer_loop(first)]
        ordered.append(Nest(tuple(group)))
        pending = [store for store in pending if store not in group]
    return ordered


def _reads(values: Iterable[Node]) -> set[Buffer]:
    return {node.data for node in walk(values) if node.op == "load"}


def _outer_loop(store: Store) -> tuple[Node | None, Node | None]:
    if store.axes:
        return store.axes[0], None
    return None, store.value.args[1] if store.value.is_reduction else None


@dataclass
class _Cutter:
    """Moves each reduction that a nest would recompute into a temporary of its own."""

    stores: list[Store] = field(default_factory=list)
    loads: dict[Node, Node] = field(default_factory=dict)
    done: dict[tuple[Node, tuple[Node, ...]], Node] = field(default_factory=dict)

    def add(self, store: Store) -> None:
        value = store.value
        if value.is_reduction and not store.axes:
            body, along = value.args
            body = self._cut(body, (along,))
            if any(node.is_reduction for node in walk([body])):
                body = self._temporary(body, (along,))  # It joins the nest that loops on `along`.
            value = reduce(value.op, body, along)
        else:
            value = self._cut(value, store.axes)
        self.stores.append(Store(store.buffer, store.axes, value))

    def _cut(self, node: Node, loops: tuple[Node, ...]) -> Node:
        if (node, loops) not in self.done:
            outer = loops[: len(node.axes)]
            if not node.is_reduction:
                args = tuple(self._cut(arg, loops) for arg in node.args)
                result = make(node.op, node.dtype, args, node.data)
            elif outer and node.axes == set(outer):
                body, along = node.args
                result = reduce(node.op, self._cut(body, (*outer, along)), along)
            else:
                result = self._temporary(node, tuple(a for a in loops if a in node.axes))
            self.done[node, loops] = result
        return self.done[node, loops]

    def _temporary(self, node: Node, axes: tuple[Node, ...]) -> Node:
        if node not in self.loads:
            store = temporary(f"temporary{len(self.loads)}", axes, node)
            self.loads[node] = load(store.buffer, axes)
            self.add(store)
        return self.loads[node]
