"""Writes text, numbers and formulas as C. `queue.h` has the functions that the formulas call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tvmops.runtime.formulas import Formula
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_TESTS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}
_PLAIN = frozenset(range(ord(" "), ord("~") + 1)) - frozenset(b'"\\?')


@dataclass(frozen=True)
class Expression:
    text: str
    is_float: bool = False


def string(text: str | None) -> str:
    """Return a literal that holds any text as it is."""
    if text is None:
        return "0"
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def number(value: float) -> str:
    if not isinstance(value, float):
        return "INT64_MIN" if value == -(2**63) else f"{value:d}ll"
    if math.isnan(value):
        return '__builtin_nan("")'
    return value.hex().replace("inf", "__builtin_inf()")


def arguments(signature: Signature, variant: Variant) -> dict[str, Expression]:
    """Return where in the array `a` each of a kernel's parameters is."""
    floats = {option.name for option in signature.options if option.kind == "float"}
    return {
        p.name: Expression(f"a[{place}].f", True)
        if p.role == "option" and p.name in floats
        else Expression(f"a[{place}].i")
        for place, p in enumerate(variant.parameters)
    }


def expression(
    formula: Formula, names: Mapping[str, Expression], integer: str = "int64_t"
) -> Expression:
    """Return a formula whose integers are worked out in that type."""
    if isinstance(formula, str):
        return names[formula]
    if not isinstance(formula, list):
        return Expression(number(formula), isinstance(formula, float))
    operation, operands = formula[0], [expression(each, names, integer) for each in formula[1:]]
    is_float, (first, *others) = any(x.is_float for x in operands), [x.text for x in operands]
    kind = "double" if is_float else integer
    if operation in _TESTS:
        return Expression(f"({first} {_TESTS[operation]} {others[0]})")
    if operation in _ARITHMETIC:
        return Expression(f"(({kind}){first} {_ARITHMETIC[operation]} {others[0]})", is_float)
    if operation == "select":
        return Expression(f"({first} ? {others[0]} : {others[1]})", is_float)
    function = {"not": "!", "power_of_two": "power_of_two"}.get(operation, f"{operation}_{kind}")
    return Expression(f"{function}({', '.join([first, *others])})", is_float)
