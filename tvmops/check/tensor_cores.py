"""What tensor cores add to a product's error: they round computed operands, and cut off sums."""

import functools
import operator
from collections.abc import Container

import ml_dtypes

from tvmops.ir.factors import factors, is_product, parted, summed_over, unnested
from tvmops.ir.graph import Buffer, Node, apply, cast, const, loads, select, times, walk
from tvmops.runtime.dtypes import BOOL, item_size, numpy_type

_CUT_OFF = 2.0**-24  # Of the sum so far, for each term.
_SUBNORMAL = 2.0**-133  # The step of bfloat16's smallest numbers. TF32's is finer.
FLUSHED = 2.0**-126  # A softmax's weight below this is 0.


def allowance(total: Node, half: str, tables: Container[Buffer]) -> Node | None:
    """Return a bound on that error for a sum in a kernel of this type, unless it is no product.

    A sum that reads one of the `tables` is in a chain.
    """
    term, summed = unnested(total)
    varying, scale, counts = parted(term, frozenset(summed))
    numbers = [factor for factor in factors(varying) if factor.dtype != BOOL]
    if not is_product(total) or total.dtype != "float32" or len(numbers) < 2:
        return None
    # A plain factor with an axis of its own is one side. Each other side is rounded.
    others = {f: frozenset().union(*(g.axes for g in numbers if g is not f)) for f in numbers}
    pairs = (node.args for node in walk([varying]) if node.op == "mul")
    squared = {f for a, b in pairs for f in factors(a) if f in factors(b)}
    plain = [f for f in numbers if _is_plain(f, half) and f not in squared and f.axes - others[f]]
    rounded = 0 if len(plain) == len(numbers) == 2 else 1 if plain else 2
    in_chain = any(read.data.memory in tables for read in loads([total]))
    if half == "float16" and not (in_chain and plain):
        rounded = 0  # Only a chain's weights become TF32. Other computed sides take register tiles.
    info = ml_dtypes.finfo(numpy_type(half))
    terms = cast(times(along.extent for along in summed), term.dtype)
    error = apply("abs", varying) * (terms * _CUT_OFF + rounded * float(info.eps) / 2)
    if rounded:  # Among the subnormal numbers, the error is a fixed step times the other side.
        sizes = (select(apply("isnan", f * 0), 0, apply("abs", f)) for f in plain[:1] or numbers)
        step = const(_SUBNORMAL, term.dtype)
        error += functools.reduce(operator.add, sizes) * step * 0.5
    return select(counts, summed_over(error, summed) * apply("abs", scale), 0)


def _is_plain(factor: Node, half: str) -> bool:
    read = factor.args[0] if factor.op == "cast" else factor
    return read.op == "load" and (read.data.dtype == half or item_size(read.data.dtype) == 1)
