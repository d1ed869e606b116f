"""Index algebra: integer expressions as polynomials, so that equal indices are one node."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tvmops.ir.graph import Node, apply, const, is_natural, maximum, rebuilt, select, walk
from tvmops.runtime.dtypes import INDEX

# Each product of atoms, with its coefficient. An atom is any node but a sum, product or constant.
Monomial = tuple[Node, ...]
Polynomial = dict[Monomial, int]

QUOTIENTS = {"div": "mod", "floordiv": "floormod"}  # Each with its remainder.
REMAINDERS = {remainder: quotient for quotient, remainder in QUOTIENTS.items()}
_MOST_TERMS = 16  # A hash of indices would multiply out to far more, and gain nothing.
_LARGEST = 2**62


def divided(op: str, a: Node, b: Node) -> Node:
    """Return a quotient or remainder in operations that never trap. A divisor of 0 gives 0."""
    plain = op.removeprefix("floor")
    if op != plain and not (is_natural(a) and is_natural(b)):
        toward_0, rest = divided(plain, a, b), divided("mod", a, b)
        over = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
        return select(over, toward_0 - 1 if plain == "div" else toward_0 + b, toward_0)
    if b.op == "const" and b.data > 0:
        return apply(plain, a, b)
    if is_natural(b):
        return select(b > 0, apply(plain, a, maximum(b, 1)), 0)
    traps = b.equals(0) | b.equals(-1)
    return select(traps, a * b if plain == "div" else 0, apply(plain, a, select(traps, 1, b)))


def length(axis: Node) -> Node:
    """Return an axis's size as it was written. It is not negative where the axis has any point."""
    return _as_written(axis.extent)


def _as_written(size: Node) -> Node:
    return canonical(size.args[0] if size.op == "max" and size.args[1] is const(0) else size)


def canonical(index: Node) -> Node:
    """Return the one form of all the indices that differ from this one only by algebra."""
    return index if index.op in ("axis", "const") else node_of(polynomial(index))


def with_canonical_indices(node: Node, args: tuple[Node, ...]) -> Node:
    """Rebuild a node. A guard then holds the very node of the index that it guards."""
    guards = node.op in ("lt", "le") and node.axes and args[0].dtype == INDEX
    return rebuilt(node, tuple(map(canonical, args)) if guards or node.op == "load" else args)


@functools.lru_cache(4096)  # A quotient looks at its dividend's terms several times.
def polynomial(root: Node) -> Polynomial:
    """The result is shared, and must not be changed."""
    done: dict[Node, Polynomial] = {}
    for node in walk([root], _Atoms()):
        a, b = (done.get(arg, _leaf(arg)) for arg in node.args)
        found = _combined(node, a, b)
        fits = len(found) <= _MOST_TERMS and all(abs(k) < _LARGEST for k in found.values())
        done[node] = found if fits else {(node,): 1}
    return done.get(root, _leaf(root))


def node_of(terms: Polynomial) -> Node:
    def key(monomial: Monomial) -> tuple[bool, bool, list[int]]:
        return terms[monomial] < 0, not any(a.axes for a in monomial), [a.order for a in monomial]

    total = const(0)
    for monomial in sorted(terms, key=key):
        product = const(1)
        for atom in sorted(monomial, key=lambda atom: len(atom.axes)):
            product *= atom
        count = terms[monomial]
        total = total + product * count if count > 0 else total - product * -count
    return total


def linear(index: Node, axis: Node) -> tuple[Node, Node] | None:
    """Return `step` and `rest`, where the index is `step * axis + rest` and `step` has no axes."""
    step: Polynomial = {}
    rest: Polynomial = {}
    for monomial, count in polynomial(index).items():
        moving = [atom for atom in monomial if atom.axes]
        if moving == [axis]:
            step[tuple(atom for atom in monomial if atom is not axis)] = count
        elif any(axis in atom.axes for atom in moving):
            return None
        else:
            rest[monomial] = count
    return (node_of(step), node_of(rest)) if step else None


def has_unit_step(index: Node, axis: Node) -> bool:
    found = linear(index, axis)
    return found is not None and found[0] is const(1)


def radix_pairs(index: Node) -> Iterator[tuple[Node, Node]]:
    """Yield the axes (outer, inner) that an index has only as `outer * length(inner) + inner`."""
    axes = sorted(index.axes, key=lambda axis: axis.order)
    steps = {axis: found[0] for axis in axes if (found := linear(index, axis))}
    for outer in steps:
        for inner in steps:
            if outer is not inner and canonical(steps[inner] * length(inner)) is steps[outer]:
                yield outer, inner


def digits(index: Node, size: Node) -> tuple[Node, ...] | None:
    """Return the axes, outermost first, through which an index counts from 0 to `size`, if any."""
    if index.op == "axis":
        return (index,) if index.extent is size or length(index) is _as_written(size) else None
    found = _digits(index, size, canonical)
    return _digits(index, size, _as_written) if found is None else found


def _digits(index: Node, size: Node, form: Callable[[Node], Node]) -> tuple[Node, ...] | None:
    left, span = set(index.axes), const(1)
    found: list[Node] = []
    while left:
        steps = (
            a for a in sorted(left, key=lambda a: a.order) if (linear(index, a) or [0])[0] is span
        )
        if (axis := next(steps, None)) is None:
            return None
        found.insert(0, axis)
        left.remove(axis)
        index, span = canonical(index - axis * span), canonical(span * form(axis.extent))
    return tuple(found) if index is const(0) and span is form(size) else None


def unravelled(number: Node, sizes: Sequence[Node]) -> list[Node]:
    """Return the indices of an array's element, from its number in row-major order."""
    found: list[Node] = []
    for size in reversed(sizes[1:]):
        number, found = number // size, [number % size, *found]
    return [number, *found] if sizes else []


class _Atoms:
    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node.dtype != INDEX or node.op not in ("add", "sub", "mul", *QUOTIENTS, *REMAINDERS)


def _leaf(node: Node) -> Polynomial:
    if node.op == "const":
        return {(): node.data} if node.data else {}
    return {(node,): 1}


def _combined(node: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    if node.op not in ("add", "sub", "mul"):
        return _quotient(node, a, b)
    terms: Counter[Monomial] = Counter()
    if node.op == "mul":
        for left, m in a.items():
            for right, n in b.items():
                terms[tuple(sorted(left + right, key=lambda atom: atom.order))] += m * n
    else:
        terms.update(a)
        (terms.update if node.op == "add" else terms.subtract)(b)
    return {monomial: count for monomial, count in terms.items() if count}


def _quotient(node: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    """Undo the flattening of axes: (i * n + j) // n is i with remainder j, for an axis j < n."""
    if not node.axes:
        return {(node,): 1}
    dividend, divisor = node_of(a), node_of(b)
    if len(b) == 1 and (node.op.startswith("floor") or is_natural(dividend)):
        ((factors, count),) = b.items()
        whole: Polynomial = {}
        rest: Polynomial = {}
        for monomial, k in a.items():
            if k % count == 0 and Counter(factors) <= Counter(monomial):
                whole[tuple((Counter(monomial) - Counter(factors)).elements())] = k // count
            else:
                rest[monomial] = k
        if digits(node_of(rest), divisor):
            return whole if node.op in QUOTIENTS else rest
    return _leaf(apply(node.op, dividend, divisor))
