"""exp, log, tanh and their kin as vector arithmetic. LLVM would call libm once for each lane."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmops.compiler.graph import GAP, Node, Operand, apply, bits_as, cast, const, select


@dataclass(frozen=True)
class Format:
    """A floating-point type's fields, and series long enough to fill them."""

    integer: str
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # The first part has few bits, so its multiples are exact.
    exp_series: Sequence[float]  # (exp(r) - 1) / r, for |r| <= ln(2) / 2.
    expm1_series: Sequence[float]
    log_terms: int


def _taylor(terms: int) -> list[float]:
    return [1 / math.factorial(k + 1) for k in range(terms)]


# Fitted for the least greatest relative error of exp, 9.2e-8: Taylor's needs two more terms.
_FITTED = (0.999999707, 0.499991492, 0.166676366, 0.0418979759, 0.00829030624)

FORMATS = {
    "float32": Format(
        "int32", 23, 127, (355 / 512, math.log(2) - 355 / 512), _FITTED, _taylor(7), 5
    ),
    "float64": Format(
        "int64",
        52,
        1023,
        (2977044471 / 2**32, 1.9082149292705877e-10),
        _taylor(13),
        _taylor(13),
        11,
    ),
}


def _fma(a: Operand, b: Operand, c: Operand) -> Node:
    return apply("fma", a, b, c)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _split(x: Node) -> tuple[Node, Node]:
    """Return r and h such that exp(x) = 2 h exp(r), with r small and h a power of two or 0.

    h is half the scale because the scale itself overflows a little before exp does.
    """
    form = FORMATS[x.dtype]
    lowest, highest = (1 - form.bias) * math.log(2), (form.bias + 1.25) * math.log(2)
    # A gap is never positive, and was rounded by more than one part of ln(2) leaves out.
    is_gap = x.op == GAP
    r = apply("greater", lowest, x)
    r = r if is_gap else apply("lesser", highest, r)
    # Adding this rounds to an integer, and leaves h's exponent field in the lowest bits.
    rounder = 1.5 * 2**form.fraction_bits + form.bias - 1
    rounded = _fma(r, 1 / math.log(2), rounder)
    n = rounded - rounder
    for piece in (math.log(2),) if is_gap else form.ln2:
        r = _fma(n, -piece, r)
    return r, bits_as(bits_as(rounded, form.integer) << form.fraction_bits, x.dtype)


def exp(x: Node) -> Node:
    r, half = _split(x)
    return _polynomial(r, [2 * c for c in (1, *FORMATS[x.dtype].exp_series)]) * half


def expm1(x: Node) -> Node:
    r, half = _split(x)
    return _fma(r * _polynomial(r, FORMATS[x.dtype].expm1_series), half, half - 0.5) * 2


def log(x: Node) -> Node:
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    normal = apply("abs", select(subnormal, x * 2.0**form.fraction_bits, x))
    # normal = m * 2**n, with m between the square roots of 1/2 and 2.
    bits, lowest = (bits_as(v, form.integer) for v in (normal, const(0.5**0.5, x.dtype)))
    n = (bits - lowest) >> form.fraction_bits
    m = bits_as(bits - (n << form.fraction_bits), x.dtype)
    power = cast(n, x.dtype) - select(subnormal, const(form.fraction_bits, x.dtype), 0)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_terms)])
    finite = _fma(power, form.ln2[0], _fma(power, form.ln2[1], s * series))
    beyond = select(x.equals(0), const(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, finite, x), beyond)


def log1p(x: Node) -> Node:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + select(apply("isnan", lost), 0, lost)


def tanh(x: Node) -> Node:
    less = expm1(apply("abs", x) * -2)
    return apply("copysign", less / (less + 2), x)


def sigmoid(x: Node) -> Node:
    return 1 / (exp(-x) + 1)


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, sigmoid)
}
