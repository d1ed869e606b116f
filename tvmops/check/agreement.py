"""Compares a candidate's results with the default kernel's. Only the order of sums may differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.check.case import named
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.dtypes import HALVES, STORED_INTEGERS, compute_type
from tvmops.runtime.variant import Variant
from tvmops.schedules.knobs import RULE

# The error allowed, as shares of an element and of the mean magnitude.
_SHARES = {"float32": (1e-4, 1e-5), "float64": (1e-11, 1e-12)}
# One rounding: as a share of an element, and the step between subnormal numbers.
_ROUNDING = {"float16": (2.0**-10, 2.0**-24), "bfloat16": (2.0**-7, 2.0**-133)}
_ROUNDING |= dict.fromkeys(STORED_INTEGERS, (0.0, 1.0))
_CHUNK = 1 << 16  # Elements whose temporaries stay in the cache.


def named_results(variant: Variant, value: Any, gradients: Sequence[Any]) -> dict[str, Any]:
    """Return a call's arrays by what a message calls them."""
    names = (f"the gradient of {name}" for name in variant.gradients)
    return named("the result", value) | dict(zip(names, gradients, strict=True))


def rounded_operands(variant: Variant) -> str | None:
    """Return the type of the tensor cores whose tiles a tuned kernel changes, if it does."""
    tuning = variant.tuning
    tiles = tuning and dict(tuning.settings).get(RULE) in ("product", "chain")
    on_gpu = tuning and tuning.target.startswith(PORTABLE)
    return variant.dtype if tiles and on_gpu and variant.dtype in HALVES else None


class Expected:
    """One of the default kernel's results, with the error that is allowed around it.

    Where tensor cores round operands to a type, `half`, other tiles round them otherwise.
    """

    def __init__(self, name: str, array: np.ndarray, half: str | None = None) -> None:
        self._name, self._array = name, array
        self._wide = compute_type(array.dtype.name)
        of_element, of_mean = _SHARES[self._wide]
        rounding, step = _ROUNDING.get(array.dtype.name, (0.0, 0.0))
        self._relative = of_element + rounding
        self._absolute = of_mean * self._mean_magnitude() + step
        if half and "float" in array.dtype.name:
            sizes = (np.abs(chunk.astype(self._wide)) for chunk in _chunks(array))
            largest = max((own.max(where=np.isfinite(own), initial=0) for own in sizes), default=0)
            self._absolute += _ROUNDING[half][0] / 2 * float(largest)

    def mismatch(self, found: np.ndarray) -> str:
        """Describe the first element that is too far off, or return "" if there is none."""
        bits = f"u{found.itemsize}"
        for number, (ours, theirs) in enumerate(
            zip(_chunks(self._array), _chunks(found), strict=True)
        ):
            differ = ours.view(bits) != theirs.view(bits)
            if not differ.any():
                continue
            # Widening is slow, and few 16-bit results differ at all.
            chosen = differ if found.itemsize == 2 else slice(None)
            wrong = self._too_far(ours[chosen], theirs[chosen])
            if wrong.size:
                index = np.arange(ours.size)[chosen][wrong[0]]
                at = list(map(int, np.unravel_index(number * _CHUNK + index, found.shape)))
                return (
                    f"{self._name}{f' at {at}' if at else ''} is {theirs[index]!s}, but the "
                    f"default kernel gives {ours[index]!s}"
                )
        return ""

    def _too_far(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        ours, theirs = ours.astype(self._wide, copy=False), theirs.astype(self._wide, copy=False)
        with np.errstate(all="ignore"):
            excess = np.abs(theirs - ours)
            excess -= self._relative * np.abs(ours)  # NaN where ours is not finite.
            suspects = np.flatnonzero(~(excess <= self._absolute))
        ours, theirs = ours[suspects], theirs[suspects]
        return suspects[(ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))]

    def _mean_magnitude(self) -> float:
        mean = 0.0
        for chunk in _chunks(self._array):
            shares = np.abs(chunk.astype(self._wide, copy=False)) / self._array.size
            total = shares.sum()
            mean += float(total if np.isfinite(total) else shares[np.isfinite(shares)].sum())
        return mean


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
