"""Tells whether a peer computed what we did."""

from collections.abc import Sequence

import numpy as np

from tvmops.runtime.dtypes import STORED_INTEGERS

# These allow for the peers' rounding, which is far coarser than ours: a long float32 sum taken in
# order drops its small terms, and PyTorch rounds log-probabilities to a 16-bit input's type.
TOLERANCE = {"float64": 1e-9, "float32": 5e-3, "float16": 2e-2, "bfloat16": 1e-1}
_CHUNK = 2**16  # Elements compared at once, so that temporaries stay in the cache.


def difference(
    found: Sequence[np.ndarray],
    ours: Sequence[np.ndarray],
    peaked: bool = False,
    dtype: str = "bfloat16",
) -> float:
    """Return the worst difference in any result, over our element's size plus our mean size.

    The gradient of a mean is tiny, so that any fixed absolute allowance would pass zeros.

    Inputs of a wide spread make results `peaked`: nearly all 0, so that their mean is below the
    rounding of the few large terms that cancel. Their root mean square takes its place.

    A result that is stored in a coarser type than the workload's `dtype` counts by its own limit.
    """
    if len(found) != len(ours):
        return np.inf
    limit = TOLERANCE[dtype]
    pairs = zip(found, ours, strict=True)
    return max(
        _difference(a.ravel(), b.ravel(), peaked)
        * min(limit / TOLERANCE.get(b.dtype.name, limit), 1)
        for a, b in pairs
    )


@np.errstate(all="ignore")
def _difference(found: np.ndarray, ours: np.ndarray, peaked: bool) -> float:
    if found.size != ours.size:
        return np.inf
    if peaked:
        floor = np.sqrt(np.square(ours, dtype=np.float64).mean())
    else:
        floor = np.abs(ours).mean(dtype=np.float64)
    if ours.dtype == np.float16:  # Below its smallest normal number, few digits are left.
        floor += float(np.finfo(np.float16).tiny)
    worst = 0.0
    for start in range(0, ours.size, _CHUNK):
        a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (found, ours))
        # A value at the edge between two integers may be stored as either.
        differ = ~(np.abs(a - b) <= 1) if ours.dtype.name in STORED_INTEGERS else a != b
        largest = np.max(np.abs(a - b) / (np.abs(b) + floor), where=differ, initial=0)
        worst = max(worst, np.inf if np.isnan(largest) else float(largest))
    return worst
