"""For the NumPy formulas that results are checked against, which are given as lists of terms.

The summed magnitudes of a result's terms set the error that it may have.
"""

from typing import Any

import numpy as np


def summed(terms: Any, shape: tuple[int, ...]) -> list[Any]:
    """Add up the positive terms and the negative ones, along the axes that `shape` broadcasts."""
    padded = (1,) * (np.ndim(terms) - len(shape)) + shape
    axes = tuple(place for place, size in enumerate(padded) if size == 1)
    return [
        side(terms, 0).sum(axes, np.longdouble).reshape(shape) for side in (np.maximum, np.minimum)
    ]


def summed_along(terms: Any, axis: int) -> list[Any]:
    """Do the same along one axis, which is kept."""
    shape = list(terms.shape)
    shape[axis] = 1
    return summed(terms, tuple(shape))
