"""Recognises formulas that overflow or cancel as written, and gives forms that do not."""

import math
from collections.abc import Callable

from tvmops.ir.cutting import cut, expanded
from tvmops.ir.function import Function
from tvmops.ir.graph import Node, apply, const, rewriter
from tvmops.ir.operations import MAX_SHIFTED

_SMALL_POWERS = range(-4, 9)  # These are multiplied out.


def simplified(function: Function) -> Function:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        form = _FORMS.get(node.op) if "float" in node.dtype else None
        return form(*args) if form else None

    return cut(expanded(function).rewritten(rewriter(rule)))


def _logarithm(x: Node) -> Node:
    if x.op == "sigmoid":
        return 0 - apply("logaddexp", 0, -x.args[0])
    exponent = _exponent(x) if x.op == "add" else None
    return apply("log", x) if exponent is None else exponent


def _log1p(x: Node) -> Node:
    return _logarithm(x + 1) if x.op == "exp" else apply("log1p", x)


def _quotient(a: Node, b: Node) -> Node:
    """Return a / b, with a sigmoid for 1 / (1 + exp(x)) and for exp(x) / (exp(x) + exp(y))."""
    pairs = (b.args, b.args[::-1]) if b.op == "add" else ()
    for own, other in pairs:
        if own is a and a.op == "exp" and (exponent := _exponent(other)) is not None:
            return apply("sigmoid", a.args[0] - exponent)
    for own, other in pairs:
        if own is const(1, b.dtype) and other.op == "exp":
            return a * apply("sigmoid", -other.args[0])
    return a / b


def _difference(a: Node, b: Node) -> Node:
    if a is const(1, b.dtype) and b.op == "exp":
        return 0 - apply("expm1", *b.args)
    if a is const(1, b.dtype) and b.op == "sigmoid":
        return apply("sigmoid", -b.args[0])
    return apply(MAX_SHIFTED, a - b) if b.op == "amax" and b.args[0] is a else a - b


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op != "const" or exponent.data not in _SMALL_POWERS:
        return apply("pow", x, exponent)
    count = int(exponent.data)
    if count < 0:
        return _power(1 / x, const(-count, x.dtype))
    if count == 0:
        return const(1, x.dtype)
    half = _power(x, const(count // 2, x.dtype))
    return half * half * x if count % 2 else half * half


def _exponent(x: Node) -> Node | None:
    """Return the logarithm of a sum of exponentials and positive constants, or else None."""
    if x.op == "const":
        return const(math.log(x.data), x.dtype) if x.data > 0 else None
    if x.op == "add" and (a := _exponent(x.args[1])) is not None:
        b = _exponent(x.args[0])
        return None if b is None else apply("logaddexp", b, a)
    return x.args[0] if x.op == "exp" else None


_FORMS: dict[str, Callable[..., Node]] = {
    "log": _logarithm,
    "log1p": _log1p,
    "div": _quotient,
    "sub": _difference,
    "pow": _power,
}
