"""Decides whether one analytic slope is right, with as few calls as will settle it."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tvmops.check.gradients.lines import Line, Rung
from tvmops.check.gradients.loss import EPSILON, Loss
from tvmops.check.gradients.refine import RATIO, extrapolate, hidden_rounding, refine
from tvmops.check.gradients.settings import Settings

# Slopes to the two sides that differ by this fraction may be a kink, even if their mean is right.
SUSPECT_BEND = 1e-2
# Noise does not make three steps agree to within this fraction of a mismatch.
BEYOND_DOUBT = 1e-4
# The analytic side rounds too: `p - 1` is off by this much, however close to 0 it is.
ANALYTIC_ROUNDING = 8 * EPSILON


class Outcome(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    KINK = 2
    INFINITE = 3
    EDGE = 4
    NOISE = 5


class Verdict(NamedTuple):
    outcome: Outcome
    numeric: float = math.nan
    step: float = math.nan


@dataclass(frozen=True)
class Judge:
    settings: Settings
    floor: float  # min_abs_error, shrunk with a small gradient.

    @classmethod
    def of(cls, settings: Settings, loss: Loss, gradient: np.ndarray) -> "Judge":
        finite = np.isfinite(gradient)
        largest = max(gradient.max(where=finite, initial=0), -gradient.min(where=finite, initial=0))
        shrunk = max(settings.min_abs_error * float(largest), ANALYTIC_ROUNDING * loss.largest)
        return cls(settings, min(settings.min_abs_error, shrunk))

    def passes_at_once(self, loss: Loss, rung: Rung, analytic: Any) -> Any:
        """Tell which elements need no second look."""
        smooth = abs(rung.bend) <= SUSPECT_BEND * abs(rung.slope) + self.floor
        unseen = rung.still & (loss.has_nan or loss.has_infinity)
        return self._confirms(loss, rung, analytic, rung.slope) & smooth & ~unseen

    def verdict(self, line: Line, analytic: float, *, find_kinks: bool = True) -> Verdict:
        """Without `find_kinks`, a slope that agrees at the first step is not looked at again."""
        loss, step = line.loss, self.settings.step * line.unit
        rung = line.rung(step)
        if math.isnan(analytic):
            return Verdict(Outcome.FAILED, rung.slope if rung else math.nan)
        if rung is not None:
            if rung.still and loss.has_nan:
                return Verdict(Outcome.FAILED)
            if rung.still and loss.has_infinity and (analytic == 0 or math.isinf(analytic)):
                return Verdict(Outcome.INFINITE)  # It may reach only outputs that have no weight.
            if not find_kinks and self._confirms(loss, rung, analytic, rung.slope):
                return Verdict(Outcome.PASSED, rung.slope, step)
            if verdict := self._by_neighbours(line, rung, analytic):
                return verdict
        return self._by_ladder(line, step, analytic)

    def _relative(self, analytic: Any, numeric: Any) -> Any:
        size = np.where(np.isinf(analytic), 0.0, abs(analytic)) + abs(numeric)
        return self.settings.max_rel_error * size

    def _confirms(self, loss: Loss, rung: Rung, analytic: Any, numeric: Any) -> Any:
        """Agreement counts only if the step was large enough to have shown a mismatch."""
        rounding = EPSILON * np.where(rung.still, loss.typical, rung.moved) / rung.step
        limit = np.maximum(self.floor, self._relative(analytic, numeric))
        return (abs(analytic - numeric) < limit) & (rounding < limit)

    def _by_neighbours(self, line: Line, rung: Rung, analytic: float) -> Verdict | None:
        """Settle mild curvature, and a plainly wrong slope, from the steps on either side."""
        fine = line.rung(rung.step / RATIO)
        coarse = fine and line.rung(rung.step * RATIO)
        if not (fine and coarse):
            return None
        (near, near_bend), (slope, bend) = extrapolate(fine, rung), extrapolate(rung, coarse)
        limit = max(self.floor, self._relative(analytic, slope))
        if max(abs(near - slope), abs(near_bend), abs(bend)) > limit:
            return None
        if self._confirms(line.loss, rung, analytic, slope):
            return Verdict(Outcome.PASSED, slope, rung.step)
        excess = abs(analytic - slope) - limit
        doubt = max(abs(near - slope), abs(near_bend)) / BEYOND_DOUBT
        doubt += hidden_rounding(line, line.loss.largest) / rung.step
        if excess > doubt and not fine.still:
            return Verdict(Outcome.FAILED, slope, rung.step)
        return None

    def _by_ladder(self, line: Line, step: float, analytic: float) -> Verdict:
        estimate = refine(line, step)
        if estimate is None:
            return Verdict(Outcome.EDGE)
        relative = self._relative(analytic, estimate.slope)
        limit = max(self.floor, relative)
        if estimate.bend > limit + estimate.bend_error:
            return Verdict(Outcome.KINK)
        mismatch = abs(analytic - estimate.slope)
        steep = math.isinf(analytic) and estimate.error > abs(estimate.slope) + 1
        if mismatch > limit + estimate.error + estimate.bend and not steep:
            if mismatch < ANALYTIC_ROUNDING:
                return Verdict(Outcome.NOISE)
            return Verdict(Outcome.FAILED, estimate.slope, estimate.step)
        if estimate.error <= max(self.settings.min_abs_error, relative) or mismatch < relative:
            return Verdict(Outcome.PASSED, estimate.slope, estimate.step)
        return Verdict(Outcome.NOISE)
