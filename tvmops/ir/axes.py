"""Moves expressions between axes: renaming them, ordering them, and removing them from a test."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tvmops.ir.graph import FALSE, TRUE, Node, cast, reduce, walk
from tvmops.ir.indexing import with_canonical_indices


@dataclass(frozen=True)
class _Unentered:
    """The nodes that a renaming need not look into."""

    meanings: Mapping[Node, Node]
    moved: frozenset[Node]

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node in self.meanings or node.is_reduction or not node.axes & self.moved


def rename(
    root: Node, meanings: Mapping[Node, Node], held: Callable[[Node], Node] | None = None
) -> Node:
    """Replace free axes, or indices made of them, all at once.

    A reduction is never copied, since two loops might add its terms in different orders. It becomes
    a read of the stage that `held` makes of it.
    """
    meanings = {old: new for old, new in meanings.items() if old is not new}
    moved = frozenset().union(*(old.axes for old in meanings))
    done = dict(meanings)

    def renamed(node: Node) -> Node:
        if node not in done and node.is_reduction and node.axes & moved:
            assert held
            done[node] = rename(held(node), meanings)
        return done.get(node, node)

    for node in walk([root], _Unentered(meanings, moved)):
        args = tuple(map(renamed, node.args))
        done[node] = with_canonical_indices(node, args)
    return renamed(root)


def in_memory_order(axes: Iterable[Node], root: Node) -> list[Node]:
    """Sort axes as the largest arrays under `root` have them, the fastest moving last."""
    wanted = set(axes)
    if len(wanted) < 2:
        return list(wanted)
    nodes = walk([root])
    loads = sorted((node for node in nodes if node.op == "load"), key=lambda n: -len(n.args))
    rest = sorted(wanted, key=lambda axis: axis.order)
    order = walk([*(index for load in loads for index in load.args), *nodes, *rest])
    return [node for node in order if node in wanted]


def split_test(test: Node, along: Node) -> tuple[Node, Node]:
    """Return the part of a test that is the same along the axis, and the rest."""
    if along not in test.axes:
        return test, TRUE
    if test.op != "and":
        return TRUE, test
    (a, b), (c, d) = (split_test(arg, along) for arg in test.args)
    return a & c, b & d


def anywhere(test: Node, axes: Iterable[Node]) -> Node:
    """Return the test that `test` holds at some point of these axes."""
    for along in reversed(in_memory_order(list(axes), test)):
        same, varying = split_test(test, along)
        found = along.extent if varying is TRUE else reduce("amax", cast(varying, "float32"), along)
        test = same & (found > 0)
    return test


def either(tests: Iterable[Node]) -> Node:
    return functools.reduce(operator.or_, tests, FALSE)
