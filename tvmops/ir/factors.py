"""Tells which sums are products, and sorts a product's axes by its factors' index maps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import FALSE, TRUE, Node, apply, const, loads, reduce, select, walk
from tvmops.ir.indexing import canonical, radix_pairs


@dataclass(frozen=True)
class Sides:
    """The left factors vary along `batch` and `rows`, and the right along `batch` and `columns`."""

    batch: tuple[Node, ...]
    rows: tuple[Node, ...]
    columns: tuple[Node, ...]


def unnested(total: Node) -> tuple[Node, tuple[Node, ...]]:
    """Return the term of a sum of sums, and its axes, the outermost first."""
    axes = []
    while total.op == "sum":
        total, along = total.args
        axes.append(along)
    return total, tuple(axes)


def is_product(total: Node) -> bool:
    """Tell whether a sum has more terms than any of its arrays has elements, so that tiles pay."""
    term, summed = unnested(total)
    if not summed or "float" not in total.dtype:
        return False
    once = (spans(read, total.axes.union(summed)) for read in loads([term]))
    return len(summed) > 1 or (len(total.axes) > 1 and not any(once))


def spans(read: Node, loops: frozenset[Node]) -> bool:
    """Tell whether a load takes another element at each point of these loops."""
    apart = all(len(index.axes) < 2 or any(radix_pairs(index)) for index in read.args)
    return apart and read.axes == loops


def is_for_zero(along: Node) -> bool:
    """Tell whether an axis of a gradient has one point, unless some stride or divisor is 0."""
    size = along.extent
    return size.op == "select" and size.args[0].op == "eq" and size.args[2] is const(1)


def is_masked(node: Node) -> bool:
    return node.op == "select" and node.args[2] is const(0, node.dtype)


def unmasked(node: Node, otherwise: float = 0) -> tuple[Node, Node]:
    """Return the test outside which a node is that constant, and its value inside."""
    test, absent = TRUE, const(otherwise, node.dtype)
    while node.op == "select" and absent in node.args[1:]:
        holds, a, b = node.args
        test, node = (test & holds, a) if b is absent else (test & ~holds, b)
    return test, node


def facts_of(tests: Iterable[Node]) -> dict[Node, Node]:
    """Return the replacements that hold where these tests do."""
    return dict((test.args[0], FALSE) if test.op == "not" else (test, TRUE) for test in tests)


def is_proportional(node: Node, read: Node) -> bool:
    """Tell whether a node is `read` times something else, or 0."""
    while node is not read:
        holding = [place for place, arg in enumerate(node.args) if read in walk([arg])]
        linear = {"mul": ([0], [1]), "div": ([0],), "cast": ([0],)}
        if holding not in linear.get(node.op, ([1],) * is_masked(node)):
            return False
        node = node.args[holding[0]]
    return True


def summed_over(term: Node, axes: Sequence[Node]) -> Node:
    """Undo `unnested`."""
    for along in reversed(axes):
        term = reduce("sum", term, along)
    return term


def factors(term: Node) -> list[Node]:
    """List what a term multiplies, divides by, and tests before it counts."""
    found, pending = {term: True}, [term]
    for node in pending:
        if node.op in ("mul", "div", "and") or is_masked(node):
            parts = node.args[:2]
            found[node] = False
            if node.op == "div":
                parts = node.args[:1]
                found[node.args[1]] = True
            pending += [part for part in dict.fromkeys(parts) if part not in found]
            found |= {part: found.get(part, True) for part in parts}
    return [node for node, whole in found.items() if whole]


def parted(node: Node, summed: frozenset[Node]) -> tuple[Node, Node, Node]:
    """Return the factors that vary along a sum, the others, and the tests that do not vary."""
    one = const(1, node.dtype)
    if node.axes.isdisjoint(summed):
        return one, node, TRUE
    if is_masked(node):
        varying, constant, counts = parted(node.args[1], summed)
        inside = TRUE
        for test in conjuncts(node.args[0]):
            if test.axes.isdisjoint(summed):
                counts &= test
            else:
                inside &= test
        return select(inside, varying, 0), constant, counts
    if node.op not in ("mul", "div"):
        return node, one, TRUE
    a, b = node.args
    if node.op == "div" and not b.axes.isdisjoint(summed):
        varying, constant, counts = parted(a, summed)
        return varying / b, constant, counts
    (u, v, s), (x, y, t) = parted(a, summed), parted(b, summed)
    return apply(node.op, u, x), apply(node.op, v, y), s & t


def conjuncts(test: Node) -> Iterator[Node]:
    if test.op == "and":
        for part in test.args:
            yield from conjuncts(part)
    else:
        yield test


def exactness(quotient: Node, tests: Iterable[Node]) -> Node | None:
    """Return the one of these tests that says that a division leaves nothing over."""
    return next((test for test in tests if divisibility(test) == quotient.args), None)


def divisibility(test: Node) -> tuple[Node, Node] | None:
    """Return `a` and `b`, if the test is `a % b == 0`."""
    if test.op != "eq" or test.args[0].op != "floormod" or test.args[1] is not const(0):
        return None
    return canonical(test.args[0].args[0]), test.args[0].args[1]


def sides(term: Node, free: Sequence[Node]) -> Sides | None:
    """Return None unless the term is a product of two sides, each with axes of its own.

    The columns have the last of the `free` axes that the sides do not share.
    """
    sets = list(dict.fromkeys(factor.axes.intersection(free) for factor in factors(term)))
    widest = [axes for axes in sets if not any(axes < other for other in sets)]
    shared = frozenset.intersection(*widest)
    right = max(widest, key=lambda axes: [a in axes - shared for a in reversed(free)])
    left = frozenset().union(*(axes for axes in widest if axes != right))
    if not left or right <= left:
        return None
    rows, columns = left - right, right - left
    batch = tuple(a for a in free if a not in rows | columns)
    return Sides(batch, *(tuple(a for a in free if a in own) for own in (rows, columns)))
