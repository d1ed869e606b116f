"""Proves that a test of axes and sizes can never hold, so that an index needs no check.

It splits the test into cases of linear inequalities, and refutes each by Fourier-Motzkin
elimination. Whatever it cannot read it leaves out, which only loses proofs.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator

from tvmops.ir.graph import FALSE, TRUE, Node, is_natural, walk
from tvmops.ir.indexing import REMAINDERS, Monomial, Polynomial, length, polynomial
from tvmops.runtime.dtypes import INDEX

_MOST_CASES = 256
_MOST_INEQUALITIES = 64
_LARGEST_CONSTANT = 2**31  # With larger ones, or with data or options, a sum might wrap.

Claim = tuple[Node, bool]  # A test, and whether it holds.


@functools.lru_cache(4096)
def impossible(test: Node) -> bool:
    """Tell whether a test is false at every point of its axes. The answer may be no in error."""
    open_cases: list[tuple[list[Claim], list[Polynomial], set[Monomial]]] = [
        ([(test, True)], [], set())
    ]
    for _ in range(_MOST_CASES):
        if not open_cases:
            return True
        claims, facts, described = open_cases.pop()
        choices: list[list[Claim]] = []
        while claims:
            ways = _ways(claim := claims.pop())
            if ways is None:
                for fact in _inequalities(*claim):
                    facts.append(fact)
                    new = {part for whole in fact for part in (whole, *zip(whole))} - described
                    described |= new
                    for monomial in sorted(new, key=lambda atoms: [a.order for a in atoms]):
                        claims += [(known, True) for known in _facts_of(*monomial)]
            elif len(ways) == 1:
                claims += ways[0]
            else:
                choices.append([claim])
        if _contradict(facts):
            continue
        if not choices:
            return False
        (first,), *others = choices
        for way in _ways(first) or ():
            open_cases.append(([*way, *itertools.chain(*others)], facts.copy(), described.copy()))
    return not open_cases


def _ways(claim: Claim) -> list[list[Claim]] | None:
    """Return the ways in which a compound claim can hold, each as simpler claims."""
    test, holds = claim
    if test in (TRUE, FALSE):
        return [[]] if test.data == holds else []
    if test.op == "not":
        return [[(test.args[0], not holds)]]
    if test.op in ("and", "or"):
        parts = [(arg, holds) for arg in test.args]
        return [parts] if (test.op == "and") == holds else [[part] for part in parts]
    if test.op in ("eq", "ne") and _is_plain(test):
        a, b = test.args
        equal = (test.op == "eq") == holds
        return [[(a <= b, True), (b <= a, True)]] if equal else [[(a < b, True)], [(b < a, True)]]
    return None


def _inequalities(test: Node, holds: bool) -> Iterator[Polynomial]:
    """Yield what is at least 0."""
    if test.op in ("lt", "le") and _is_plain(test):
        low, high = test.args if holds else test.args[::-1]
        yield polynomial(high - low - int((test.op == "lt") == holds))


def _is_plain(test: Node) -> bool:
    return test.args[0].dtype == INDEX and all(
        abs(node.data) < _LARGEST_CONSTANT if node.op == "const" else is_natural(node)
        for node in walk([test])
        if node.op == "load" or "float" in node.dtype or not node.args
    )


def _facts_of(*atoms: Node) -> Iterator[Node]:
    """Yield what is known of an atom, or of a product of them."""
    if len(atoms) == 1:
        yield from _facts_of_atom(*atoms)
    elif atoms and all(map(is_natural, atoms)):
        yield (product := functools.reduce(operator.mul, atoms)) >= 0
        for place, axis in enumerate(atoms):
            if axis.op == "axis":
                others = (*atoms[:place], *atoms[place + 1 :])
                yield product <= functools.reduce(operator.mul, others, length(axis) - 1)


def _facts_of_atom(atom: Node) -> Iterator[Node]:
    if is_natural(atom):
        yield atom >= 0
    if atom.op == "axis":
        yield atom < length(atom)
    elif atom.op in ("min", "max"):
        a, b = atom.args
        yield (atom <= a) & (atom <= b) if atom.op == "min" else (atom >= a) & (atom >= b)
        yield atom.equals(a) | atom.equals(b)
    elif atom.op == "select":
        test, a, b = atom.args
        yield (test & atom.equals(a)) | (~test & atom.equals(b))
    elif atom.op in ("div", "floordiv", *REMAINDERS):
        a, b = atom.args
        rest = atom if atom.op in REMAINDERS else a - atom * b
        unknown = b <= 0 if atom.op.startswith("floor") else (b <= 0) | (a < 0)
        yield unknown | ((rest >= 0) & (rest < b))


def _contradict(facts: list[Polynomial]) -> bool:
    """Each product of atoms counts as one unknown."""
    while len(facts) <= _MOST_INEQUALITIES:
        if any(fact.keys() == {()} and fact[()] < 0 for fact in facts):
            return True
        signs = Counter((m, k > 0) for fact in facts for m, k in fact.items() if m)
        if not signs:
            break
        gone = min((m for m, _ in signs), key=lambda m: signs[m, True] * signs[m, False])
        lower, upper = ([f for f in facts if f.get(gone, 0) * sign > 0] for sign in (1, -1))
        sums = [_sum(a, -b[gone], b, a[gone]) for a in lower for b in upper]
        kept = [fact for fact in facts if gone not in fact]
        facts = list({frozenset(fact.items()): fact for fact in kept + sums}.values())
    return False


def _sum(a: Polynomial, m: int, b: Polynomial, n: int) -> Polynomial:
    """Return m * a + n * b in lowest terms. The unknowns are whole, so the constant rounds down."""
    terms = {key: m * a.get(key, 0) + n * b.get(key, 0) for key in a | b}
    common = math.gcd(*(count for key, count in terms.items() if key)) or 1
    return {key: count // common for key, count in terms.items() if count // common}
