"""Recognises nests that treat each row on its own, and orders their passes over a row."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tvmops.ir.graph import FALSE, TRUE, Node, argument, const, load, substitute, walk
from tvmops.ir.nest import Nest, Store, temporary
from tvmops.runtime.dtypes import BOOL
from tvmops.runtime.signature import INNER


@dataclass(frozen=True)
class Rows:
    """Stores of a value for each row, or for each column of each row."""

    row: Node
    column: Node
    stores: tuple[Store, ...]

    @property
    def nodes(self) -> list[Node]:
        return walk(store.value for store in self.stores)

    @property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if len(store.axes) == 1]

    @property
    def element_stores(self) -> list[Store]:
        return [store for store in self.stores if len(store.axes) == 2]

    @property
    def row_values(self) -> list[Node]:
        """The values that the elements' stores use and that are the same along a row."""
        values = [store.value for store in self.element_stores]
        varying = walk(values, {node for node in self.nodes if self.column not in node.axes})
        roots = [arg for node in varying for arg in node.args] + values
        return list(dict.fromkeys(node for node in roots if node.axes == {self.row}))

    @property
    def streams(self) -> list[Node]:
        """The loads that run along each row."""
        return [n for n in self.nodes if n.op == "load" and n.args == (self.row, self.column)]

    @property
    def gathers(self) -> list[Node]:
        """The loads of one element for each row from an input that a result may overwrite."""
        return [
            n for n in self.nodes if n.op == "load" and n.data.reusable and n.axes == {self.row}
        ]

    @property
    def inner(self) -> Node:
        """The distance in memory between a row's elements."""
        buffers = [n.data for n in self.nodes if n.op == "load"] + [s.buffer for s in self.stores]
        return argument(INNER) if any(buffer.interleaved for buffer in buffers) else const(1)

    @property
    def elements(self) -> Node:
        return self.row.extent * self.column.extent

    def replacing(self, replacements: Mapping[Node, Node]) -> "Rows":
        stores = (Store(s.buffer, s.axes, substitute(s.value, replacements)) for s in self.stores)
        return Rows(self.row, self.column, tuple(stores))

    def set_aside(self, nodes: Iterable[Node]) -> tuple[list[Store], "Rows"]:
        """Return stores of one value for each row, and the rows that load those values instead."""
        stores = [temporary("row_value", (self.row,), node) for node in nodes]
        return stores, self.replacing({s.value: load(s.buffer, s.axes) for s in stores})

    def cases(self) -> list[tuple[Node, "Rows"]]:
        """Return conditions with the rows that they leave: first the full work, then any other."""
        guard = self.guard()
        if guard is None:
            return [(TRUE, self)]
        return [(guard, self.replacing({guard: TRUE})), (~guard, self.replacing({guard: FALSE}))]

    def guard(self) -> Node | None:
        """Return a condition without which a row needs no reduction, such as "is not ignored"."""
        for node in reversed(self.nodes):
            if node.op != "select" or self.column in node.args[0].axes:
                continue
            condition = node.args[0]
            rest = self.replacing({condition: FALSE}).nodes + walk([condition])
            if reduction_groups(self.nodes) and not reduction_groups(rest):
                return condition
        return None


def as_rows(nest: Nest) -> Rows | None:
    """Return the nest as rows, if all its inner loops run along one axis of columns."""
    if any(len(store.axes) not in (1, 2) for store in nest.stores):
        return None
    row = nest.stores[0].axes[0]
    reductions = [node for node in walk(nest.values) if node.is_reduction]
    columns = {node.args[1] for node in reductions} | {a for s in nest.stores for a in s.axes[1:]}
    if len(columns) != 1 or any(node.axes != {row} for node in reductions):
        return None
    return Rows(row, columns.pop(), nest.stores)


def switches(nodes: Iterable[Node], along: Node) -> list[tuple[Node, dict[Node, Node]]]:
    """Split on a condition that the whole call shares and that each element would test.

    That gives an option such as smoothing its own loops. Each case is a condition, and the
    replacements that hold under it.
    """
    for node in nodes:
        if node.op == "select" and along in node.axes and not (test := node.args[0]).axes:
            return [(test, {test: TRUE}), (~test, {test: FALSE})]
    return [(TRUE, {})]


def reduction_groups(nodes: Iterable[Node]) -> list[list[Node]]:
    """Group the reductions among `nodes`, a walk, so that each group can share one loop."""
    depths: dict[Node, int] = {}
    groups: dict[tuple[int, Node], list[Node]] = {}
    for node in nodes:
        depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0) + node.is_reduction
        if node.is_reduction:
            groups.setdefault((depths[node], node.args[1]), []).append(node)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


@dataclass
class Pass:
    """One loop along a row, with the values that it saves for later ones or takes from earlier."""

    reductions: Sequence[Node]
    stores: Sequence[Store]
    saves: list[Node] = field(default_factory=list)
    reuses: list[Node] = field(default_factory=list)
    computes: list[Node] = field(default_factory=list)


def passes(rows: Rows, costly: Container[str]) -> list[Pass]:
    """Order a row's loops. A value that takes a `costly` operation is saved, not recomputed."""
    result = [Pass(group, ()) for group in reduction_groups(rows.nodes)]
    if rows.element_stores:
        result.append(Pass((), rows.element_stores))
    outside = {node for node in rows.nodes if rows.column not in node.axes}
    first: dict[Node, Pass] = {}

    def visit(node: Node, current: Pass) -> None:
        if node in outside or node in current.computes or node in current.reuses:
            return
        dear = node in first and any(n.op in costly for n in walk([node], outside))
        if dear and node.dtype != BOOL:
            current.reuses.append(node)
            if node not in first[node].saves:
                first[node].saves.append(node)
            return
        for arg in node.args:
            visit(arg, current)
        current.computes.append(node)
        first.setdefault(node, current)

    for current in result:
        for root in [n.args[0] for n in current.reductions] + [s.value for s in current.stores]:
            visit(root, current)
    return result
