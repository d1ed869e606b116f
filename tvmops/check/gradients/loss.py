"""The scalar loss, a weighted sum of the outputs: how far it moves, and its analytic gradient."""

import math
from typing import Any

import numpy as np

from tvmops.check.gradients.inputs import is_float
from tvmops.check.gradients.settings import Settings, invalid
from tvmops.check.gradients.subject import CheckedFunction

EPSILON = 2.0**-52

# How a function refuses a point outside its domain. InvalidArgumentError is a ValueError.
DOMAIN_ERRORS = (ValueError, ArithmeticError, AssertionError)
OUTSIDE = (math.nan, math.nan)

# An output this many times larger than the others gets a smaller random weight, or its rounding
# would drown them. The log-softmax of a logit masked with -1e30 is one.
OUTLIER = 1e6


class Loss:
    """The loss around the point that the subject's inputs hold when this is made.

    An output that is not finite there has no differences, so its weight is 0.
    """

    def __init__(self, subject: CheckedFunction, settings: Settings) -> None:
        self._subject = subject
        self._forward = subject.forward
        result = subject.forward()
        self._several = isinstance(result, tuple | list)
        parts = [np.asarray(part) for part in (result if self._several else [result])]
        self._shapes = [part.shape for part in parts]
        self._floats = [position for position, part in enumerate(parts) if is_float(part)]
        self._check_types(parts)
        self._base = self._flatten(result).copy()
        finite = np.isfinite(self._base)
        self._dead = np.flatnonzero(~finite)
        self.has_nan = bool(np.isnan(self._base).any())
        self.has_infinity = bool(np.isinf(self._base).any())
        if not (finite.any() or self.has_nan):
            raise invalid(f"{subject.name} gives no finite output, so there is nothing to compare")

        sizes = np.where(finite, np.abs(self._base), 0.0)
        self._weights = _weights(sizes, finite, settings)
        self._weights[self._dead] = 0.0
        sizes *= np.abs(self._weights)
        self.largest = float(sizes.max())
        self.typical = float(np.median(sizes[finite])) if finite.any() else 0.0
        self._squares = np.square(sizes / (self.largest or 1.0), out=sizes)
        # For a single output, Python's floats are many times faster than arrays.
        self._single = isinstance(result, float) and math.isfinite(result)
        self._value, self.first_weight = float(self._base[0]), float(self._weights[0])
        self.outputs = self._base.size

    def rise(self) -> tuple[float, float]:
        """Return how far the loss has moved, and the size of the outputs that moved.

        The outputs are subtracted before they are summed, so those that stay add no rounding.
        NaN means that the inputs have left the function's domain.
        """
        try:
            result = self._forward()
        except DOMAIN_ERRORS:
            return OUTSIDE
        if self._single and isinstance(result, float):
            rise = (float(result) - self._value) * self.first_weight
            return (rise, self.largest if rise else 0.0) if math.isfinite(rise) else OUTSIDE
        values = self._flatten(result)
        if values.shape != self._base.shape or values.dtype.kind == "c":
            return OUTSIDE
        moves = values - self._base
        if self._dead.size:
            moves[self._dead] = 0.0
        rise = _dot(moves, self._weights)
        if not math.isfinite(rise):
            return OUTSIDE
        return rise, self.largest * math.sqrt(
            _dot(np.not_equal(moves, 0, out=moves), self._squares)
        )

    def gradients(self, *, all_outputs: bool = False) -> list[Any]:
        """Return the analytic gradients. `all_outputs` weights those that are not finite too."""
        weights = self._weights.copy()
        if all_outputs:
            weights[self._dead] = 1.0
        upstream, start = [], 0
        for position, shape in enumerate(self._shapes):
            if position in self._floats:
                stop = start + math.prod(shape)
                upstream.append(weights[start:stop].reshape(shape)[()])
                start = stop
            else:
                upstream.append(np.zeros(shape))
        return list(self._subject.backward(tuple(upstream) if self._several else upstream[0]))

    def require_repeatable(self) -> None:
        if not np.array_equal(self._flatten(self._forward()), self._base, equal_nan=True):
            raise invalid(
                f"{self._subject.name} gave different results for the same input, but finite "
                "differences need a deterministic function. Fix its seed, or turn off dropout "
                "and any state that it keeps"
            )

    def _flatten(self, result: Any) -> np.ndarray:
        if not self._several:
            return np.ravel(result)
        return np.concatenate([np.ravel(result[position]) for position in self._floats])

    def _check_types(self, parts: list[np.ndarray]) -> None:
        narrow = [p for p in parts if p.dtype.kind == "c" or (is_float(p) and p.itemsize < 8)]
        if narrow or not self._floats:
            found = ", ".join(dict.fromkeys(part.dtype.name for part in narrow or parts))
            raise invalid(
                f"{self._subject.name} returned {found or 'nothing'} for float64 inputs, but "
                "finite differences need a float64 array, or a tuple of them"
            )


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # BLAS would wake its threads, which then spin on the cores that the operator needs.
    return float(np.einsum("i,i", a, b))


def _weights(sizes: np.ndarray, finite: np.ndarray, settings: Settings) -> np.ndarray:
    if settings.loss != "random":
        return np.full(sizes.size, 1.0 if settings.loss == "sum" else 1 / sizes.size)
    weights = np.random.default_rng(settings.seed).uniform(-1.0, 1.0, sizes.size)
    weights += np.copysign(0.5, weights)  # A weight near 0 would hide its output.
    limit = OUTLIER * max(1.0, float(sizes.min(where=finite, initial=np.inf)))
    outliers = sizes > limit
    weights[outliers] *= limit / sizes[outliers]
    return weights
