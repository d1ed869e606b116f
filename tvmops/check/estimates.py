"""Each operation of the expression graph in NumPy, with a running bound on a kernel's error."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmops.check.limits import ELEMENT_TOLERANCE
from tvmops.check.uniform import uniform
from tvmops.ir.graph import Node, apply, identity
from tvmops.ir.operations import COMPARISONS, INSIDE, MAX_SHIFTED, NONZERO, STOP, TIED, UNIFORM
from tvmops.runtime.dtypes import BOOL, INDEX, numpy_type

# The shares of the tolerance that a kernel may use up in one step, and in one sum. In float32 the
# first is five units in the last place, which covers the fast math functions.
STEP_SHARE = 1 / 32
SUM_SHARE = 1 / 4


@dataclass(frozen=True)
class Estimate:
    """A value in float64, the summed magnitudes of its terms, and how far rounding may move it.

    An integer or a test has an error of infinity where rounding may change it, and 0 elsewhere.
    """

    value: Any
    terms: Any = 0.0
    error: Any = 0.0

    def reshaped(self, shape: Sequence[int]) -> "Estimate":
        return Estimate(*(np.reshape(a, shape) for a in (self.value, self.terms, self.error)))


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Any other operation has the name of its NumPy function.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    NONZERO: lambda x: x != 0,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "pow": np.power,
    "atan2": np.arctan2,
    **{f"a{f}": getattr(np, f"arc{f}") for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10.0**x,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
}
_CANCELLING = ({"stage", "const"}, {"sum", "const"})
_NEVER_ROUND = ("min", "max", "abs", "copysign", "fmod", "floor", "ceil", "trunc", "round")


def given(value: Any, dtype: str) -> Estimate:
    """Return a number from outside, which a kernel reads as `dtype`."""
    if dtype in (BOOL, INDEX):
        return Estimate(np.asarray(value).astype(dtype))
    value = np.asarray(value, np.float64)
    return _settled(value, np.abs(value), np.abs(value.astype(dtype) - value))


def applied(node: Node, args: Sequence[Estimate]) -> Estimate:
    """Return the estimate of an operation on elements."""
    if node.op in (MAX_SHIFTED, INSIDE, STOP):
        return args[0]
    if node.op in TIED.values():
        return applied(apply(node.op.removeprefix("tied_"), *node.args[:2]), args[:2])
    if node.op == UNIFORM:
        doubt = sum(arg.error for arg in args)
        return replace(
            given(uniform(*(arg.value for arg in args)), node.dtype), error=np.minimum(doubt, 1)
        )
    if node.op == "select":
        return _selected(node, *args)
    if node.op == "cast":
        return _converted(node, *args)
    function = _function(node)
    value = function(*(arg.value for arg in args))
    if node.dtype in (BOOL, INDEX):
        return Estimate(value, error=_doubt(node, args))
    a, b, terms = args[0], args[-1], np.abs(value)
    if node.op in ("add", "sub"):
        terms, error = a.terms + b.terms, a.error + b.error
    elif node.op == "mul":
        size_a, size_b = np.abs(a.value), np.abs(b.value)
        terms = np.maximum(a.terms * size_b, size_a * b.terms)
        error = a.error * (size_b + b.error) + size_a * b.error
    else:
        terms = a.terms / np.abs(b.value) if node.op == "div" else terms
        error = _moved(function, args, value)
    if node.op not in (*_NEVER_ROUND, "rounded"):
        size = np.abs(value)
        if node.op == "logaddexp":  # It adds a logarithm to the larger operand, which may cancel.
            size = terms = size + np.fmax(value - np.maximum(a.value, b.value), 0)
        step = STEP_SHARE * ELEMENT_TOLERANCE[node.dtype] * size
        error = error + step + float(np.finfo(node.dtype).smallest_subnormal)
    return _settled(value, terms, error)


def reduced(node: Node, body: Estimate, size: int) -> Estimate:
    """Return the estimate of a reduction along the last axis of the arrays."""
    shape = (*body.value.shape[:-1], size)
    value, terms, error = (np.broadcast_to(a, shape) for a in (body.value, body.terms, body.error))
    how: dict[str, Any] = {"axis": -1}
    if node.op == "prod":
        product = value.prod(**how)
        moved = (np.abs(value) + error).prod(**how) - np.abs(product)
        own = SUM_SHARE * ELEMENT_TOLERANCE.get(node.dtype, 0) * max(size / 64, 1) * np.abs(product)
        return _settled(product, np.abs(product), np.abs(moved) + own)
    if node.op != "sum":
        extreme = np.max if node.op == "amax" else np.min
        best = extreme(value, **how, initial=identity(node).data)
        rivals = ~(np.abs(value - best[..., None]) > error + error.max(**how, initial=0)[..., None])
        return _settled(best, np.abs(best), error.max(**how, initial=0, where=rivals))
    if node.dtype == INDEX:
        return Estimate(value.sum(**how), error=error.sum(**how))
    own = SUM_SHARE * ELEMENT_TOLERANCE[node.dtype] * np.abs(value).sum(**how)
    total = value.sum(**how, dtype=np.longdouble).astype(np.float64)
    return _settled(total, terms.sum(**how), error.sum(**how) + own)


def _function(node: Node) -> Callable[..., Any]:
    if node.op == "rounded":
        return lambda x: x.astype(numpy_type(node.data)).astype(np.float64)
    if node.op == "nextafter":
        return lambda *both: np.nextafter(*(x.astype(node.dtype) for x in both)).astype(np.float64)
    return _FUNCTIONS.get(node.op) or getattr(np, node.op)


def _settled(value: Any, terms: Any, error: Any) -> Estimate:
    """An infinite value is exact, and an error that cannot be worked out is unbounded."""
    if np.isfinite(error).all():
        return Estimate(value, terms, error)
    return Estimate(value, terms, np.where(np.isfinite(value), np.fmin(error, np.inf), 0))


def _moved(function: Callable[..., Any], args: Sequence[Estimate], value: Any) -> Any:
    """Return how far the errors of its arguments can move a function. This sees jumps too."""
    values, total = [arg.value for arg in args], 0.0
    for place, arg in enumerate(args):
        if np.any(arg.error):
            ends = (arg.value - arg.error, arg.value + arg.error)
            results = (function(*values[:place], end, *values[place + 1 :]) for end in ends)
            total = total + np.fmax(*(np.abs(result - value) for result in results))
    return total


def _doubt(node: Node, args: Sequence[Estimate]) -> Any:
    error = functools.reduce(np.add, (arg.error for arg in args))
    if node.op == "isnan" or not np.any(error):
        return 0.0
    if (
        node.op == NONZERO
    ):  # Terms that cancel here, as in a softmax of one element, may leave noise.
        return np.where((np.abs(args[0].value) <= error) & (error > 0), np.inf, 0)
    if node.op not in COMPARISONS or node.args[0].dtype in (BOOL, INDEX):
        return error
    # Values that are equal here, as a maximum and its element are, are equal in a kernel too.
    distance = np.abs(args[0].value - args[1].value)
    # A sum that cancels to a constant here need not do so there.
    stored = {"stage" if arg.op == "load" and arg.data.temporary else arg.op for arg in node.args}
    near = (distance <= error) & ((error if stored in _CANCELLING else distance) > 0)
    return np.where(near | np.isinf(error), np.inf, 0)


def _selected(node: Node, test: Estimate, a: Estimate, b: Estimate) -> Estimate:
    value, terms = np.where(test.value, a.value, b.value), np.where(test.value, a.terms, b.terms)
    error = np.where(test.value, a.error, b.error)
    if np.any(test.error):
        apart = np.abs(a.value - b.value) if "float" in node.dtype else np.inf
        error = np.where(test.error > 0, apart + a.error + b.error, error)
    return _settled(value, terms, error)


def _converted(node: Node, a: Estimate) -> Estimate:
    source, result = node.args[0].dtype, given(a.value, node.dtype)
    if "float" in node.dtype:
        terms = a.terms if "float" in source else result.terms
        error = np.minimum(a.error, 1) if source == BOOL else a.error
        return Estimate(result.value, terms, result.error + error)
    moved = _moved(np.trunc, [a], result.value) if "float" in source else a.error
    return Estimate(result.value, error=np.where(moved == 0, 0, np.inf))
