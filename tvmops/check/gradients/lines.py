"""Lines through the point, along one element or one direction, and the loss along them."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from tvmops.check.gradients.loss import OUTSIDE, Loss

# Up to this size an element moves by `step` itself. Beyond it the step grows in proportion.
LARGE = 2.0**14
# Refinement stops at this step, or at this fraction of an element smaller than that needs.
FINEST = 5e-11
FINEST_FRACTION = 1e-5
# Functions guard against 0 with a floor such as this one, under which a gradient is a convention.
NEVER_UNDER = 1e-20


class Rung(NamedTuple):
    """The loss at one step to either side of the point: floats, or arrays for many elements."""

    step: Any
    ahead: Any  # How far the loss rises at +step.
    behind: Any  # And at -step.
    moved: Any  # The size of the weighted outputs that changed, which sets their rounding.

    @property
    def still(self) -> Any:
        return (self.moved == 0) & (self.ahead == 0) & (self.behind == 0)

    @property
    def slope(self) -> Any:
        return (self.ahead - self.behind) / (2 * self.step)

    @property
    def bend(self) -> Any:
        """The slope ahead less the slope behind. It vanishes with the step, except at a kink."""
        return (self.ahead + self.behind) / self.step


class Line(Protocol):
    loss: Loss
    unit: float  # What `step` is multiplied by.
    size: float  # Of the elements that move.

    def finest(self) -> float:
        """Return the smallest step worth taking."""

    def rung(self, step: float) -> Rung | None:
        """Step to both sides and back. None means that a step left the domain."""


def _rung(step: float, ahead: tuple[float, float], behind: tuple[float, float]) -> Rung | None:
    if math.isnan(ahead[0]) or math.isnan(behind[0]):
        return None
    return Rung(step, ahead[0], behind[0], max(ahead[1], behind[1]))


def _finest(size: float) -> float:
    return max(min(FINEST, FINEST_FRACTION * size), NEVER_UNDER) if size else FINEST


def element_rungs(loss: Loss, flat: np.ndarray, step: float) -> Rung:
    """Step along each element in turn. A rung that leaves the domain holds NaN.

    A check spends its time in this loop, so all else is done on whole arrays.
    """
    sizes = np.abs(flat)
    steps = (sizes + step * np.maximum(1.0, sizes / LARGE)) - sizes
    found: list[float] = []
    rise, cells = loss.rise, flat.data
    for element, (value, move) in enumerate(zip(flat.tolist(), steps.tolist(), strict=True)):
        if move > 0:
            cells[element] = value + move
            found += rise()
            cells[element] = value - move
            found += rise()
            cells[element] = value
        else:
            found += 2 * OUTSIDE
    ahead, moved_ahead, behind, moved_behind = np.reshape(found, (-1, 4)).T
    return Rung(steps, ahead, behind, np.maximum(moved_ahead, moved_behind))


class ElementLine:
    def __init__(self, loss: Loss, flat: np.ndarray, element: int) -> None:
        self.loss, self._flat, self._element = loss, flat, element
        self._value = flat.item(element)
        self.size = abs(self._value)
        self.unit = max(1.0, self.size / LARGE)

    def finest(self) -> float:
        return max(_finest(self.size), 8 * math.ulp(self.size))

    def rung(self, step: float) -> Rung | None:
        step = (self.size + step) - self.size  # One that floating point can take to both sides.
        if not step > 0:
            return None
        flat, element, value = self._flat, self._element, self._value
        flat[element] = value + step
        ahead = self.loss.rise()
        flat[element] = value - step
        behind = self.loss.rise()
        flat[element] = value
        return _rung(step, ahead, behind)


class DirectionLine:
    """Moves `flat`, which holds the values of `origin` between rungs, along `direction`."""

    unit = 1.0  # The direction itself is longer where an element is large.

    def __init__(
        self, loss: Loss, flat: np.ndarray, origin: np.ndarray, direction: np.ndarray
    ) -> None:
        self.loss, self._flat, self._origin, self._direction = loss, flat, origin, direction
        sample = np.abs(origin[:: 1 + origin.size // 1000])
        self.size = float(np.median(np.where(sample < LARGE, sample, LARGE)))

    def finest(self) -> float:
        sizes = np.abs(self._origin)
        return _finest(float(sizes.min(where=sizes > 0, initial=1.0)))

    def rung(self, step: float) -> Rung | None:
        # The step has as few bits as the direction, so that adding their product rounds nothing.
        fraction, exponent = math.frexp(step)
        step = math.ldexp(round(fraction * 32), exponent - 5)
        ahead = self._rise(step)
        behind = self._rise(-step)
        self._flat[:] = self._origin
        return _rung(step, ahead, behind)

    def _rise(self, step: float) -> tuple[float, float]:
        np.multiply(self._direction, step, out=self._flat, dtype=np.float64)
        self._flat += self._origin
        return self.loss.rise()
