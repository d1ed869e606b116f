"""The one table of the operations that a function's expressions may hold."""

import math
from dataclasses import dataclass
from typing import Literal

# These three pass their first operand on, and say something of it.
MAX_SHIFTED = "max_shifted"  # It is f(x) - f(the row's maximum of x), for an increasing f.
INSIDE = "inside"  # It is an index that is known to be in range.
WITHIN = "within"  # (value, index, size): it is an inlined stage's, at an index still to check.

# Whether any gradient has arrived in a sum. It keeps a 0 from meeting a slope of NaN.
NONZERO = "nonzero"
SCATTER = "scatter"  # (term, *indices): the whole value of a stage that adds terms into zeros.
SCAN = "scan"  # The whole value of a stage that is a recurrence's state. See scans.py.
CARRY = "carry"  # (*axes): in a scan's step, the state before it.
LARGEST = "largest"  # (term, along, rank): the whole value of a stage of top-k's indices.
STOP = "stop_gradient"
UNIFORM = "uniform"  # (seed, *indices)
# (old, new, ties): the extreme of the two, where so many equal terms share the old one's gradient.
TIED = {"max": "tied_max", "min": "tied_min"}


@dataclass(frozen=True)
class Operation:
    """`types` describes the operands and the result. `operands` is None if their number varies.

    A "number" is a float or an integer, "bits" are an integer or a bool, and all have one type,
    which is the result's. A "test" gives a bool. The verifier has a case for each of its "own".

    `cost` is roughly the instructions for one element. `sign` is how it is printed, if infix.
    """

    operands: int | None
    types: Literal["number", "float", "integer", "bits", "test", "own"]
    cost: int = 1
    sign: str = ""


@dataclass(frozen=True)
class Monoid:
    """What a reduction repeats, and its value over no elements."""

    combine: str
    identity: float


MONOIDS = {
    "sum": Monoid("add", 0),
    "prod": Monoid("mul", 1),
    "amax": Monoid("max", -math.inf),
    "amin": Monoid("min", math.inf),
}

_UNARY = (
    *("exp", "expm1", "exp2", "exp10", "log", "log1p", "log2", "log10", "sigmoid", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_BINARY = ("pow", "logaddexp", "atan2", "hypot", "fmod", "nextafter")

OPERATIONS: dict[str, Operation] = {
    "const": Operation(0, "own", 0),
    "argument": Operation(0, "own", 0),
    "axis": Operation(1, "integer", 0),
    "load": Operation(None, "own", 0),
    "select": Operation(3, "own"),
    "cast": Operation(1, "own"),
    "rounded": Operation(1, "float", 4),  # To the narrower type that is its data.
    "add": Operation(2, "number", sign="+"),
    "sub": Operation(2, "number", sign="-"),
    "mul": Operation(2, "number", sign="*"),
    "div": Operation(2, "number", 4, "/"),  # Integers round toward 0, and the divisor is never 0.
    "mod": Operation(2, "integer", 4, "%"),
    "floordiv": Operation(2, "integer", 4, "//"),  # As in NumPy, a divisor of 0 gives 0.
    "floormod": Operation(2, "integer", 4, "%"),
    "min": Operation(2, "number"),
    "max": Operation(2, "number"),
    "shl": Operation(2, "integer", sign="<<"),
    "shr": Operation(2, "integer", sign=">>"),
    "and": Operation(2, "bits", sign="and"),
    "or": Operation(2, "bits", sign="or"),
    "not": Operation(1, "bits"),
    "lt": Operation(2, "test", sign="<"),
    "le": Operation(2, "test", sign="<="),
    "eq": Operation(2, "test", sign="=="),
    "ne": Operation(2, "test", sign="!="),
    "isnan": Operation(1, "test"),
    NONZERO: Operation(1, "test"),
    **dict.fromkeys(("abs", "floor", "ceil", "trunc", "round"), Operation(1, "float")),
    "copysign": Operation(2, "float"),
    **dict.fromkeys(("sqrt", "rsqrt"), Operation(1, "float", 4)),
    **dict.fromkeys(_UNARY, Operation(1, "float", 12)),
    **dict.fromkeys(_BINARY, Operation(2, "float", 24)),
    **dict.fromkeys(MONOIDS, Operation(2, "own")),  # (body, axis)
    **dict.fromkeys((SCATTER, SCAN, CARRY), Operation(None, "own")),
    LARGEST: Operation(3, "own"),
    UNIFORM: Operation(None, "own", 16),
    STOP: Operation(1, "number", 0),
    **dict.fromkeys(TIED.values(), Operation(3, "number")),
    MAX_SHIFTED: Operation(1, "float", 0),
    INSIDE: Operation(1, "integer", 0),
    WITHIN: Operation(3, "own", 0),
}

WHOLE_STAGES = (SCATTER, SCAN, LARGEST)
COMPARISONS = ("lt", "le", "eq", "ne")
# The functions of floats that a declaration calls by name, and each target provides.
MATH = tuple(
    name
    for name, operation in OPERATIONS.items()
    if operation.types == "float" and name not in ("rounded", MAX_SHIFTED)
)
