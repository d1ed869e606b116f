"""Integer arithmetic on a call's sizes and addresses, as data that a bundle can hold."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A number, the name of an argument, or a list of an operation and its operands.
Formula = Any


def _quotient(a: int, b: int) -> int:
    """Divide as a kernel does, rounding toward zero.

    Both branches of a `select` are worked out, so a divisor of 0 must not raise.
    """
    if not b:
        return 0
    return a // b if (a < 0) == (b < 0) else -(-a // b)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _quotient,
    "mod": lambda a, b: a - b * _quotient(a, b),
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "power_of_two": lambda n: 1 << max(n - 1, 0).bit_length(),  # The least that is at least n.
}


def value_name(number: int) -> str:
    """Name a value that several formulas share."""
    return f"@{number}"


def leaves(formula: Formula) -> Iterator[Any]:
    """Yield a formula's numbers and names."""
    if not isinstance(formula, list):
        yield formula
        return
    for operand in formula[1:]:
        yield from leaves(operand)


def names_in(formula: Formula) -> list[str]:
    return [leaf for leaf in leaves(formula) if isinstance(leaf, str)]


def evaluate(
    formula: Formula,
    known: Mapping[str, Any],
    operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
) -> Formula:
    """Work out as much of a formula as the known arguments allow."""
    if isinstance(formula, str):
        return known.get(formula, formula)
    if not isinstance(formula, list):
        return formula
    operands = [evaluate(operand, known, operations) for operand in formula[1:]]
    if any(isinstance(operand, str | list) for operand in operands):
        return [formula[0], *operands]
    return operations[formula[0]](*operands)
