"""The derivative of every operation on elements."""

import math
from collections.abc import Callable, Iterator, Sequence

from tvmops.errors import NoGradientError
from tvmops.ir.graph import TRUE, Node, Operand, apply, cast, const, reduce, select
from tvmops.ir.operations import MAX_SHIFTED, STOP, TIED

# How a result moves with one operand: the factors of the derivative, after the test that the
# operand counts at all. Factors stay apart so that those which a sum does not vary can leave it.
Slope = tuple[Operand, ...]

_LN2, _LN10 = math.log(2), math.log(10)


def _sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, const(-1, x.dtype), 0))


def _extreme(loses: Node, tie: Node, dtype: str) -> Slope:
    """A tie of an elementwise maximum or minimum gives each side half, as in PyTorch."""
    return ~loses, select(tie, const(0.5, dtype), 1)


def _tied(old_loses: Node, new_loses: Node, tie: Node, count: Node) -> list[Slope | None]:
    shares = (select(tie, own / (count + 1), 1) for own in (count, 1))
    return [*zip((~old_loses, ~new_loses), shares, strict=True), None]


def _divisor(y: Node, a: Node, b: Node) -> Slope:
    # The first form does not wait for b inside a sum. The second cannot overflow on its way.
    return (TRUE, a, 1 / b, 1 / b, -1) if b.axes < y.axes else (TRUE, y, 1 / b, -1)


def _bell(x: Node, rate: float) -> Node:
    """Return the slope of the sigmoid at `rate * x`. From its value, the tail would cancel to 0."""
    tail = apply("exp", apply("abs", x) * -rate)
    share = 1 / (tail + 1)
    return tail * share * share


def _angle(a: Node, b: Node) -> list[Slope]:
    inverse = 1 / apply("hypot", a, b)
    away = ~(a.equals(0) & b.equals(0))
    return [(away, b * inverse, inverse), (away, a * inverse, inverse, -1)]


# From the result and the operands to a slope for each operand, or None for a derivative of 0.
Table = dict[str, Callable[..., Sequence[Slope | None]]]
DERIVATIVES: Table = {
    "add": lambda y, a, b: [(TRUE,), (TRUE,)],
    "sub": lambda y, a, b: [(TRUE,), (TRUE, -1)],
    "mul": lambda y, a, b: [(TRUE, b), (TRUE, a)],
    "div": lambda y, a, b: [(TRUE, 1 / b), _divisor(y, a, b)],
    "select": lambda y, test, a, b: [None, (test,), (~test,)],
    "max": lambda y, a, b: [_extreme(t, a.equals(b), y.dtype) for t in (a < b, b < a)],
    "min": lambda y, a, b: [_extreme(t, a.equals(b), y.dtype) for t in (b < a, a < b)],
    TIED["max"]: lambda y, a, b, n: _tied(a < b, b < a, a.equals(b), n),
    TIED["min"]: lambda y, a, b, n: _tied(b < a, a < b, a.equals(b), n),
    "abs": lambda y, x: [(TRUE, _sign(x))],
    "copysign": lambda y, a, b: [(TRUE, _sign(a) * _sign(y)), None],
    "fmod": lambda y, a, b: [(TRUE,), (TRUE, apply("trunc", a / b), -1)],
    "hypot": lambda y, a, b: [(~y.equals(0), a / y), (~y.equals(0), b / y)],
    "pow": lambda y, a, b: [
        (~b.equals(0), b, apply("pow", a, b - 1)),
        (~(a.equals(0) & (b >= 0)), y, apply("log", a)),
    ],
    "sqrt": lambda y, x: [(TRUE, 0.5 / y)],
    "rsqrt": lambda y, x: [(TRUE, y, y, y, -0.5)],
    "exp": lambda y, x: [(TRUE, y)],
    "expm1": lambda y, x: [(TRUE, apply("exp", x))],
    "exp2": lambda y, x: [(TRUE, y, _LN2)],
    "exp10": lambda y, x: [(TRUE, y, _LN10)],
    "log": lambda y, x: [(TRUE, 1 / x)],
    "log1p": lambda y, x: [(TRUE, 1 / (x + 1))],
    "log2": lambda y, x: [(TRUE, (1 / _LN2) / x)],
    "log10": lambda y, x: [(TRUE, (1 / _LN10) / x)],
    "sigmoid": lambda y, x: [(TRUE, _bell(x, 1))],
    "logaddexp": lambda y, a, b: [(TRUE, apply("sigmoid", d)) for d in (a - b, b - a)],
    "erf": lambda y, x: [(TRUE, apply("exp", -(x * x)), 2 / math.sqrt(math.pi))],
    "sin": lambda y, x: [(TRUE, apply("cos", x))],
    "cos": lambda y, x: [(TRUE, apply("sin", x), -1)],
    "tan": lambda y, x: [(TRUE, 1 + y * y)],
    "asin": lambda y, x: [(TRUE, apply("rsqrt", (1 - x) * (1 + x)))],
    "acos": lambda y, x: [(TRUE, apply("rsqrt", (1 - x) * (1 + x)), -1)],
    "atan": lambda y, x: [(TRUE, *[1 / apply("hypot", x, 1)] * 2)],
    "atan2": lambda y, a, b: _angle(a, b),
    "sinh": lambda y, x: [(TRUE, apply("cosh", x))],
    "cosh": lambda y, x: [(TRUE, apply("sinh", x))],
    "tanh": lambda y, x: [(TRUE, _bell(x, 2), 4)],
    "asinh": lambda y, x: [(TRUE, 1 / apply("hypot", x, 1))],
    "acosh": lambda y, x: [(TRUE, apply("rsqrt", x - 1) * apply("rsqrt", x + 1))],
    "atanh": lambda y, x: [(TRUE, 1 / ((1 - x) * (1 + x)))],
    **dict.fromkeys(("floor", "ceil", "trunc", "round", STOP), lambda y, x: [None]),
    **dict.fromkeys(("cast", "rounded", MAX_SHIFTED), lambda y, x: [(TRUE,)]),
}
# The same slopes, in forms that can be differentiated again at 0, for a few more instructions.
SMOOTH: Table = {
    **DERIVATIVES,
    "sigmoid": lambda y, x: [(TRUE, y, apply("sigmoid", -x))],
    "tanh": lambda y, x: [(TRUE, apply("sigmoid", x * 2), apply("sigmoid", x * -2), 4)],
    "pow": lambda y, a, b: [
        (~(b.equals(0) & a.equals(0)), b, apply("pow", a, b - 1)),
        DERIVATIVES["pow"](y, a, b)[1],
    ],
}


def slopes(node: Node, table: Table = DERIVATIVES) -> Iterator[tuple[Node, frozenset[Node], tuple]]:
    """Yield each operand that counts, the axes along which it is used, and its slope."""
    if node.op == "sum":
        body, along = node.args
        yield body, node.axes | {along}, (TRUE,)
    elif node.op == "prod":
        yield node.args[0], node.axes | {node.args[1]}, (TRUE, _of_the_others(*node.args))
    elif node.is_reduction:
        body = node
        axes: list[Node] = []
        # Ties share alike across all the axes of one reduction.
        while body.op == node.op and body.args[1] not in axes:
            body, along = body.args
            axes.insert(0, along)
        ties = cast(body.equals(node), node.dtype)
        for along in axes:
            ties = reduce("sum", ties, along)
        beaten = body < node if node.op == "amax" else node < body
        # Only NaN has no tie with itself.
        yield body, node.axes.union(axes), (~beaten, select(ties > 0, 1 / ties, math.nan))
    elif node.op in table:
        for operand, slope in zip(node.args, table[node.op](node, *node.args), strict=True):
            if slope:
                yield operand, node.axes, slope
    else:
        raise NoGradientError(
            f"{node.op} has no derivative. Write the result without it, or give the gradient by "
            "hand, with `@op.gradient` on an operator declared with @tvmops.operator."
        )


def _of_the_others(factor: Node, along: Node) -> Node:
    """Return the product of the other factors. A 0 or an infinity cannot be divided out."""
    plain = ~factor.equals(0) & (apply("abs", factor) < math.inf)
    ordinary, odd = (reduce("prod", select(test, factor, 1), along) for test in (plain, ~plain))
    alone = reduce("sum", cast(~plain, factor.dtype), along).equals(1)
    return select(plain, ordinary / factor * odd, select(alone, ordinary, ordinary * odd))
