"""`te.uniform` in NumPy."""

from typing import Any

import numpy as np

from tvmops.ir.hashing import BITS, NARROW, STEP, WIDE


@np.errstate(over="ignore")
def uniform(*counters: Any) -> Any:
    key, (*leading, last) = np.uint64(0), (np.asarray(each).astype(np.uint64) for each in counters)
    for counter in leading:
        key = _mixed(key + (counter + np.uint64(1)) * np.uint64(STEP), WIDE)
    (low, high), (first, second) = (
        (x.astype(np.uint32), (x >> 32).astype(np.uint32)) for x in (last, key)
    )
    bits = _mixed(_mixed(low ^ first, NARROW) + second + high * np.uint32(NARROW[0][1]), NARROW)
    return (bits >> (32 - BITS)) * 2.0**-BITS


def _mixed(bits: Any, rounds: tuple[tuple[int, int], ...]) -> Any:
    for shift, factor in rounds:
        bits = (bits ^ (bits >> shift)) * bits.dtype.type(factor)
    return bits
