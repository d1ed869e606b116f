"""Checks an input along random directions, each of which moves all its elements at once."""

import numpy as np

from tvmops.check.gradients.analytic import analytic_gradients
from tvmops.check.gradients.elements import check_element
from tvmops.check.gradients.findings import Findings
from tvmops.check.gradients.inputs import CheckedInput
from tvmops.check.gradients.lines import LARGE, DirectionLine
from tvmops.check.gradients.loss import DOMAIN_ERRORS, Loss
from tvmops.check.gradients.report import Comparison
from tvmops.check.gradients.settings import Settings
from tvmops.check.gradients.subject import CheckedFunction
from tvmops.check.gradients.verdict import Judge, Outcome, Verdict

# How many steps the point moves to leave kinks and edges behind. The next coarser step clears them.
ASIDE = 20
_SPOILED = (Outcome.KINK, Outcome.EDGE, Outcome.NOISE)


def check_directions(
    subject: CheckedFunction,
    loss: Loss,
    given: CheckedInput,
    gradient: np.ndarray,
    settings: Settings,
) -> Findings:
    """One element at a kink or an edge spoils every direction, so then a nearby point is used."""
    rng = np.random.default_rng([settings.seed, given.position, 1])
    here = _Point(loss, given, gradient, settings)
    findings = here.not_finite() or here.compare(rng, give_up=True)
    # Several kinks can cancel and look like a failure, for which no element is then to blame.
    if findings.culprit or loss.has_nan or not findings.count(Outcome.FAILED, *_SPOILED):
        return findings
    here.step_aside(rng)
    try:
        nearby = Loss(subject, settings)
        other = analytic_gradients(subject, nearby)[given]
        if isinstance(other, np.ndarray) and not nearby.has_nan:
            there = _Point(nearby, given, other, settings)
            findings = there.not_finite() or there.compare(rng)
            findings.notes.append(
                f"To avoid kinks and edges, the check moved up to {ASIDE} steps from the point."
            )
    except DOMAIN_ERRORS:
        findings.notes.append("A point nearby is outside the function's domain.")
    finally:
        here.restore()
    return findings


class _Point:
    def __init__(
        self, loss: Loss, given: CheckedInput, gradient: np.ndarray, settings: Settings
    ) -> None:
        self._loss, self._given, self._settings = loss, given, settings
        self._judge = Judge.of(settings, loss, gradient)
        self._count = settings.directions or 0
        span = settings.span(gradient.size)
        self._start, self._flat, self._gradient = span.start, given.flat[span], gradient[span]
        self._origin = self._flat.copy()
        self._fixed = np.flatnonzero(~(np.isfinite(self._origin) & np.isfinite(self._gradient)))
        self._large = np.flatnonzero((self._origin > LARGE) | (self._origin < -LARGE))
        self._usable = self._gradient
        if not np.isfinite(self._gradient[self._fixed]).all():
            self._usable = np.nan_to_num(self._gradient, posinf=0.0, neginf=0.0)

    def not_finite(self) -> Findings | None:
        """No direction can hold a NaN or an infinite slope, so try a few of those singly."""
        slopes, values = self._gradient[self._fixed], self._origin[self._fixed]
        suspects = [
            *self._fixed[np.isnan(slopes) | np.isnan(values)][: self._count],
            *self._fixed[np.isinf(slopes) & np.isfinite(values)][: self._count],
        ]
        culprit = next(filter(None, map(self._convict, suspects)), None)
        if not (culprit or self._loss.has_nan):
            return None
        slope = np.full(self._count, culprit.analytic if culprit else np.nan)
        return Findings(np.full(self._count, Outcome.FAILED), slope, slope * np.nan, None, culprit)

    def compare(self, rng: np.random.Generator, *, give_up: bool = False) -> Findings:
        """With `give_up`, a spoiled direction stands for those after it."""
        verdicts: list[Verdict] = []
        slopes, culprit, searched = np.zeros(self._count), None, False
        for at in range(self._count if self._fixed.size < self._origin.size else 0):
            direction = self._direction(rng)
            slopes[at] = self._along(direction, slice(None))
            line = DirectionLine(self._loss, self._flat, self._origin, direction)
            verdict = self._judge.verdict(line, slopes.item(at), find_kinks=False)
            verdicts.append(verdict)
            if verdict.outcome is Outcome.FAILED and not searched:
                culprit, searched = self._search(direction, verdict, slopes.item(at)), True
            if give_up and verdict.outcome in _SPOILED:
                break
        rest = verdicts[-1] if verdicts else Verdict(Outcome.INFINITE)
        verdicts += [rest] * (self._count - len(verdicts))
        outcomes, numeric, _ = map(np.array, zip(*verdicts, strict=True))
        return Findings(outcomes, slopes, numeric, None, culprit)

    def step_aside(self, rng: np.random.Generator) -> None:
        """Move each element a little towards the inside of the range that the elements span."""
        finite = np.isfinite(self._origin)
        low = self._origin.min(where=finite, initial=np.inf)
        high = self._origin.max(where=finite, initial=-np.inf)
        inside = low + 0.382 * (high - low) if low < high else np.inf  # Unlikely to be a kink.
        shift = rng.uniform(0.5, 1.0, self._origin.size)
        shift *= ASIDE * self._settings.step
        np.negative(shift, out=shift, where=self._origin > inside)
        shift[self._large] *= np.abs(self._origin[self._large]) / LARGE
        shift[self._fixed] = 0.0
        self._flat += shift

    def restore(self) -> None:
        self._flat[:] = self._origin

    def _direction(self, rng: np.random.Generator) -> np.ndarray:
        """Return entries of either sign from 1/2 to 1, so that none hides its element."""
        bits = rng.integers(-128, 128, self._origin.size, np.int8)
        bits ^= ~(bits ^ (bits >> 1)) & 64  # Now the bit of 64 differs from the sign.
        direction = np.multiply(bits, np.float32(1 / 128))
        if self._large.size:
            direction = direction.astype(np.float64)
            direction[self._large] *= 2 ** np.ceil(np.log2(abs(self._origin[self._large]) / LARGE))
        direction[self._fixed] = 0.0
        return direction

    def _along(self, direction: np.ndarray, part: slice) -> float:
        return float(np.einsum("i,i", self._usable[part], direction[part]))

    def _search(self, direction: np.ndarray, failed: Verdict, slope: float) -> Comparison | None:
        """Find a wrong element, by following the half that holds more of the mismatch."""
        start, stop, mismatch = 0, direction.size, slope - failed.numeric
        while stop - start > 1:
            half = slice(start, (start + stop) // 2)
            line = DirectionLine(self._loss, self._flat[half], self._origin[half], direction[half])
            rung = line.rung(failed.step)
            if rung is None:
                return None
            share = self._along(direction, half) - rung.slope
            if abs(share) >= abs(mismatch - share):
                stop, mismatch = half.stop, share
            else:
                start, mismatch = half.stop, mismatch - share
        return self._convict(start)

    def _convict(self, at: int) -> Comparison | None:
        analytic = self._gradient.item(at)
        verdict = check_element(self._loss, self._judge, self._flat, at, analytic)
        if verdict.outcome is not Outcome.FAILED:
            return None
        return Comparison(self._given.index(self._start + at), analytic, verdict.numeric)
