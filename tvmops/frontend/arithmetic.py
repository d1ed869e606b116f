"""What each operation of TE means in the expression graph."""

from collections.abc import Callable, Sequence

import numpy as np

from tvmops.errors import UnsupportedError
from tvmops.ir.graph import (
    Node,
    apply,
    cast,
    const,
    intern,
    is_natural,
    maximum,
    minimum,
    select,
    substitute,
    walk,
)
from tvmops.ir.indexing import divided
from tvmops.ir.operations import MATH
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX

_WIDTHS = (BOOL, INDEX, "float32", "float64")
_FAR = 2.0**63


def _division(op: str) -> Callable[[Node, Node], Node]:
    def divide(a: Node, b: Node) -> Node:
        if a.dtype != INDEX:
            return apply("fmod" if op.endswith("mod") else "div", a, b)
        # It stays whole, so that an index can be inverted, and loaded as a vector.
        if op.startswith("floor") or (is_natural(a) and is_natural(b)):
            return apply("floor" + op.removeprefix("floor"), a, b)
        return divided(op, a, b)

    return divide


def _plain(op: str) -> Callable[..., Node]:
    return lambda *operands: apply(op, *operands)


_OPERATIONS: dict[str, Callable[..., Node]] = {
    **{
        name: _plain(name.lower())
        for name in ("Add", "Sub", "Mul", "Min", "Max", "LT", "LE", "EQ", "NE")
    },
    **{p + name: _plain(name.lower()) for name in ("And", "Or", "Not") for p in ("", "Bitwise")},
    "BitwiseXor": lambda a, b: (a | b) & ~(a & b),
    "LShift": lambda a, b: a << (b & 63),
    "RShift": lambda a, b: a >> (b & 63),
    "GT": lambda a, b: b < a,
    "GE": lambda a, b: b <= a,
    **{name: _division(name.lower()) for name in ("Div", "Mod", "FloorDiv", "FloorMod")},
}
_LOGIC = ("And", "Or", "Not", "BitwiseAnd", "BitwiseOr", "BitwiseNot", "BitwiseXor")
FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: _plain(name) for name in (*MATH, "isnan")},
    "fabs": _plain("abs"),
    "nearbyint": _plain("round"),
    "ldexp": lambda x, n: x * apply("exp2", n),
}


def knows(kind: str) -> bool:
    return kind in _OPERATIONS or kind in FUNCTIONS or kind == "if_then_else"


def applied(kind: str, operands: Sequence[Node], real: str) -> Node:
    """Apply an operation by its name in TE. A math function reads an integer as a `real`."""
    if kind == "if_then_else":
        return select(operands[0], *_widened(operands[1:], BOOL))
    if kind in FUNCTIONS:
        return FUNCTIONS[kind](*_widened(operands, real))
    return _OPERATIONS[kind](*_widened(operands, BOOL if kind in _LOGIC else INDEX))


def _widened(operands: Sequence[Node], least: str) -> list[Node]:
    dtype = max([least, *(node.dtype for node in operands)], key=_WIDTHS.index)
    return [cast(node, dtype) for node in operands]


def converted(value: Node, written: str, dtype: str) -> Node:
    """Return a cast to the type that was `written`, whose values are held as `dtype`."""
    if dtype == BOOL:
        return value if value.dtype == BOOL else ~value.equals(0)
    if written in FLOATS and written != dtype:
        return intern("rounded", dtype, (cast(value, dtype),), written)
    if written not in ("float32", "float64", "int32", INDEX) and value.dtype != BOOL:
        raise UnsupportedError(
            f"it converts to {written}. Use int32, int64, bool or a floating-point type of at "
            "least 16 bits."
        )
    if dtype == INDEX and "float" in value.dtype:  # A plain cast is undefined beyond the range.
        inside = cast(select(apply("abs", value) < _FAR, value, -_FAR), INDEX)
        value = select(value >= _FAR, 2**63 - 1, inside)
    if written == "int32" and value.dtype != BOOL:
        return _wrapped(cast(value, INDEX))
    return cast(value, dtype)


def stored(value: Node, dtype: str, real: str) -> Node:
    """Return what a result of this type keeps of a value. Integers saturate, and NaN gives 0."""
    if dtype in FLOATS:
        return converted(value, dtype, dtype if dtype == "float64" else real)
    limits = np.iinfo(dtype)
    if "float" not in value.dtype:
        return minimum(maximum(cast(value, INDEX), limits.min), limits.max)
    inside = select(apply("isnan", value), 0, minimum(maximum(value, limits.min), limits.max))
    # In float32, the largest int32 rounds up.
    return minimum(cast(inside, INDEX), limits.max) if limits.bits == 32 else cast(inside, INDEX)


def _wrapped(value: Node) -> Node:
    """Keep the lowest 32 bits, as a signed number."""
    if value.op == "const":
        return const((value.data + 2**31) % 2**32 - 2**31)
    return (value << 32) >> 32


def unwrapped(index: Node, whole: bool = False) -> Node:
    """Return an index or a size with no cast of its axes and sizes to 32 bits.

    TE code makes such casts only to match types, and they would hide how the index moves. In a
    range, which is `whole`, a cast of their sum is such a one too.
    """
    casts: dict[Node, Node] = {}
    for node in walk([index]):
        if node.op == "shr" and node.args[0].op == "shl":
            inner = node.args[0].args[0]
            if (whole or inner.op in ("axis", "argument")) and node is _wrapped(inner):
                casts[node] = substitute(inner, casts)
    return substitute(index, casts) if casts else index
