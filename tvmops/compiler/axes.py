"""Moves expressions between axes: renaming them, ordering them, and removing them from a test."""

import functools
import operator
from collections.abc import Iterable, Mapping

from tvmops.compiler.graph import FALSE, TRUE, Node, axis, cast, make, reduce, walk


def rename(node: Node, meanings: Mapping[Node, Node]) -> Node:
    """Replace free axes by index expressions, all at once. A reduction keeps its own apart."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node.axes.isdisjoint(meanings):
            return node
        if node.op == "axis":
            return meanings[node]
        if node not in done and node.is_reduction:
            body, along = node.args
            inner = {a: meanings.get(a, a) for a in node.axes}
            own = axis(along.extent, {a for index in inner.values() for a in index.axes})
            done[node] = reduce(node.op, rename(body, {**inner, along: own}), own)
        elif node not in done:
            done[node] = make(node.op, node.dtype, tuple(map(visit, node.args)), node.data)
        return done[node]

    return visit(node)


def in_memory_order(axes: Iterable[Node], root: Node) -> list[Node]:
    """Sort axes as the largest arrays under `root` have them, the fastest moving last."""
    nodes = walk([root])
    loads = sorted((node for node in nodes if node.op == "load"), key=lambda n: -len(n.args))
    order = walk([*(index for load in loads for index in load.args), *nodes, *axes])
    return [node for node in order if node.op == "axis" and node in set(axes)]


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
