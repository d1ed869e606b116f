"""exp, and the functions that are made from it or level off as fast."""

import math
from collections.abc import Sequence

from tvmops.ir.graph import Node, Operand, apply, bits_as, const, select
from tvmops.ir.operations import MAX_SHIFTED
from tvmops.schedules.cpu import libm
from tvmops.schedules.cpu.math_series import FORMATS, LN_2, LOG10_2, clamp, fma, polynomial
from tvmops.schedules.cpu.subnormals import RAISE


def taylor(terms: int) -> list[float]:
    """Return the series of (exp(r) - 1) / r."""
    return [1 / math.factorial(k + 1) for k in range(terms)]


# Both are for |r| <= ln(2) / 2. The first is fitted for the least greatest relative error of exp,
# 9.2e-8: Taylor's needs two more terms.
_EXP_SERIES = {
    "float32": (0.999999707, 0.499991492, 0.166676366, 0.0418979759, 0.00829030624),
    "float64": taylor(13),
}
_EXPM1_SERIES = {"float32": taylor(7), "float64": taylor(13)}

# For `_levelling`, fitted for the least greatest relative error of its result: 3.9e-9 and 5.2e-8.
_TANH_SERIES = (
    1.0,
    0.16666663,
    0.008333437,
    0.00019834324,
    2.7727003e-06,
    2.3359252e-08,
    2.2761056e-10,
)
_ERF_SERIES = (
    1.1283792,
    0.34221905,
    0.08048491,
    0.012578688,
    0.0014719983,
    8.718407e-05,
    2.6732525e-05,
    -1.790009e-06,
    2.2752074e-07,
)


def _split(x: Node, log_of_2: Sequence[float], halvings: Operand = 1) -> tuple[Node, Node]:
    """Return r and h such that b**x = 2**halvings * h * b**r, with r small and h a power of two.

    `log_of_2` is the logarithm of 2 to the base b, in parts. h must be a normal number, which is
    what `halvings` is for. It is 0 where its exponent is one less than the least.
    """
    form = FORMATS[x.dtype]
    rounder = form.rounder + form.bias - halvings  # This leaves h's exponent field.
    rounded = fma(x, 1 / sum(log_of_2), rounder)
    n = rounded - rounder
    for part in log_of_2:
        x = fma(n, -part, x)
    return x, bits_as(bits_as(rounded, form.integer) << form.fraction_bits, x.dtype)


def _limited(x: Node, log_of_2: float, halvings: int = 1) -> Node:
    """Bring x within the range of `_split`, with overflow and underflow as they were."""
    bias = FORMATS[x.dtype].bias
    return clamp(x, (halvings - bias) * log_of_2, (bias + 1.25) * log_of_2)


def _power(
    x: Node, log_of_2: Sequence[float], ln_base: float, series: Sequence[float] = ()
) -> Node:
    """Return b**x. Its scale is two normal factors, so that the result may be subnormal."""
    deep, negative = -FORMATS[x.dtype].fraction_bits - 2, x < 0
    halvings = select(negative, const(deep, x.dtype), 1)
    r, scale = _split(_limited(x, sum(log_of_2), deep), log_of_2, halvings)
    terms = (1, *(series or _EXP_SERIES[x.dtype]))
    near_1 = polynomial(r, [c * ln_base**k for k, c in enumerate(terms)])
    return near_1 * select(negative, const(2.0**deep, x.dtype), 2) * scale


def _of_gap(x: Node, halvings: int, raised: int = 0) -> Node:
    """Return exp(x) * 2**raised, with `halvings` as for `_split`.

    A gap is never positive, and was rounded by more than one part of ln(2) leaves out.
    """
    lowest = (halvings - FORMATS[x.dtype].bias) * math.log(2)
    r, scale = _split(apply("greater", lowest, x), [math.log(2)], halvings)
    rest = 2.0 ** (halvings + raised)
    return polynomial(r, [c * rest for c in (1, *_EXP_SERIES[x.dtype])]) * scale


def exp(x: Node) -> Node:
    if x.op == MAX_SHIFTED:
        return _of_gap(x, -FORMATS[x.dtype].fraction_bits - 2)
    return _power(x, LN_2[x.dtype], 1)


def raised_exp(gap: Node) -> Node:
    """Return exp(gap) * 2**RAISE, which is normal or 0."""
    return _of_gap(gap, 1 - RAISE, RAISE)


def exp2(x: Node, series: Sequence[float] = ()) -> Node:
    return _power(x, [1], math.log(2), series)


def exp10(x: Node) -> Node:
    return _power(x, LOG10_2[x.dtype], math.log(10))


def _scaled_expm1(x: Node, halvings: int) -> Node:
    """Return (exp(x) - 1) / 2**halvings, for an x in the range of `_split`."""
    r, scale = _split(x, LN_2[x.dtype], halvings)
    return fma(r * polynomial(r, _EXPM1_SERIES[x.dtype]), scale, scale - 0.5**halvings)


def _unsigned_expm1(x: Node) -> Node:
    """Return expm1, but for the sign of a zero."""
    return _scaled_expm1(_limited(x, math.log(2)), 1) * 2


def expm1(x: Node) -> Node:
    return apply("copysign", _unsigned_expm1(x), x)


def _quarter_expm1(x: Node) -> Node:
    """Return (exp(|x|) - 1) / 4, or a finite number whose double overflows."""
    highest = (FORMATS[x.dtype].bias + 2.25) * math.log(2)
    return _scaled_expm1(apply("lesser", highest, apply("abs", x)), 2)


def sinh(x: Node) -> Node:
    less = _quarter_expm1(x)
    return apply("copysign", fma(less / (less + 0.25), 0.5, less * 2), x)


def cosh(x: Node) -> Node:
    quarter = _quarter_expm1(x) + 0.25
    return fma(quarter, 2, 0.125 / quarter)


def _levelling(x: Node, series: Sequence[float], limit: float) -> Node:
    """Return t / sqrt(1 + t**2), where t is x times a series in x**2.

    For tanh, t is sinh. A ratio of polynomials takes more operations, and is noisy near 1. This
    form damps the error of t there, never passes 1, and is exactly 1 well before `limit`.
    """
    x = clamp(x, -limit, limit)
    t = x * polynomial(x * x, series)
    return t / apply("sqrt", fma(t, t, 1))


def tanh(x: Node) -> Node:
    if x.dtype == "float32":
        return _levelling(x, _TANH_SERIES, 12)
    less = _unsigned_expm1(apply("abs", x) * -2)
    return apply("copysign", less / (less + 2), x)


def erf(x: Node) -> Node:
    return _levelling(x, _ERF_SERIES, 6) if x.dtype == "float32" else libm.call("erf", x)
