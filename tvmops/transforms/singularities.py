"""Tells the products of 0 and infinity in a gradient that have a limit from those that have none.

Two kinds are known to be 0. Every other stays NaN, so that a true singularity is seen.

- An overflow that a later function levels off, as in exp(-exp(x)). The infinity stands for a
  large number, on which the result no longer depends.
- A cusp times a smooth factor that is 0, as in sqrt(x) * x. The product's slope there is the cusp's
  value times the factor's slope, however steep the cusp is.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from tvmops.ir.axes import anywhere, either
from tvmops.ir.graph import FALSE, TRUE, Node, apply, walk
from tvmops.ir.operations import MAX_SHIFTED

T = TypeVar("T")

_EXPONENTIALS = ("exp", "expm1", "exp2", "exp10", "sinh", "cosh")
_BOUNDED = ("tanh", "sigmoid", "erf", "atan", "atan2", "sin", "cos")
_LOGARITHMS = ("log", "log1p", "log2", "log10", "asinh", "acosh")
_LEVELLING = (*_EXPONENTIALS, *_BOUNDED, "div", "rsqrt", "pow")

# The size of the first operand at which the slope is infinite, with a finite value or without.
_CUSPS = {"sqrt": 0, "pow": 0, "asin": 1, "acos": 1, "acosh": 1}
_POLES = {"rsqrt": 0, "log": 0, "log2": 0, "log10": 0, "atanh": 1}


def is_exponential(node: Node) -> bool:
    """Tell whether a node overflows at an operand of ordinary size."""
    return node.op in _EXPONENTIALS and node.args[0].op != MAX_SHIFTED


class Singularities:
    """Works out where a graph's slopes are infinite, for the nodes at which that matters."""

    def __init__(self) -> None:
        self._known: dict[Callable, dict] = {}

    def counts(self, node: Node, operand: Node, factors: Sequence[Node]) -> Node:
        """Return the test that a gradient, which has these factors, goes on to a node's operand."""
        if node.op == "mul" and (cusp := self._found(_at_cusp, operand)) is not FALSE:
            other = node.args[node.args[0] is operand]
            if other.op != "const" or other.data == 0:
                return ~(cusp & node.equals(0) & other.equals(0) & ~self._found(_singular, other))
        levels = node.op in _LEVELLING and (node.op != "div" or operand is node.args[1])
        if levels and self._found(_overflows, operand):
            lost = apply("abs", operand).equals(math.inf) & (apply("abs", node) < math.inf)
            # A later pole, such as a logarithm's, makes the result depend on what was lost.
            for factor in (factor for factor in factors if factor.op != "const"):
                lost &= apply("abs", factor) < math.inf
            return ~(lost & ~self._found(_singular, operand))
        return TRUE

    def _found(self, rule: Callable[[Node, list[T]], T], root: Node) -> T:
        """Apply a rule from the inputs up. It takes a node, and what it gave for the operands."""
        known = self._known.setdefault(rule, {})
        for node in walk([root], known):
            known[node] = rule(node, [known[arg] for arg in node.args])
        return known[root]


def _overflows(node: Node, operands: list[bool]) -> bool:
    """Tell whether finite inputs can make a node, and a slope on the way to it, infinite.

    Under a logarithm an overflow is no large number but a wrong one, which must stay loud.
    """
    if "float" not in node.dtype or node.op in (*_BOUNDED, *_LOGARITHMS, "rsqrt"):
        return False
    if node.op == "div":
        return operands[0]
    cubic = _is_product(node) and any(map(_is_product, node.args))
    return cubic or is_exponential(node) or node.op == "pow" or any(operands)


def _is_product(node: Node) -> bool:
    return node.op == "mul" and all(arg.axes for arg in node.args)


def _singular(node: Node, operands: list[Node]) -> Node:
    """Return the test that some slope on the way to a node is infinite."""
    if "float" not in node.dtype:
        return FALSE
    if node.is_reduction:
        return operands[0] if operands[0] is FALSE else anywhere(operands[0], node.args[1:])
    own = _reaches(node, _CUSPS | _POLES)
    if node.op == "div" and node.args[1].op != "const":
        own = node.args[1].equals(0)
    elif node.op == "log1p":
        own = node.args[0].equals(-1)
    return own | _inherited(node, operands)


def _at_cusp(node: Node, operands: list[Node]) -> Node:
    """Return the test that a cusp leads to a node, element by element."""
    if "float" not in node.dtype or node.is_reduction:
        return FALSE
    return _reaches(node, _CUSPS) | _inherited(node, operands[:1] if node.op == "div" else operands)


def _reaches(node: Node, sizes: dict[str, int]) -> Node:
    if node.op not in sizes or not any(inner.op == "load" for inner in walk(node.args[:1])):
        return FALSE
    return apply("abs", node.args[0]).equals(sizes[node.op])


def _inherited(node: Node, operands: list[Node]) -> Node:
    if node.op == "select":
        return (node.args[0] & operands[1]) | (~node.args[0] & operands[2])
    return either(operands)
