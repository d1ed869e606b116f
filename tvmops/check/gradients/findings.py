"""What the comparisons for one input found, and its entry in the report."""

from dataclasses import dataclass, field

import numpy as np

from tvmops.check.gradients.inputs import CheckedInput
from tvmops.check.gradients.loss import Loss
from tvmops.check.gradients.report import Comparison, InputReport
from tvmops.check.gradients.verdict import Outcome

SKIPPED = {
    Outcome.KINK: "at a kink",
    Outcome.INFINITE: "infinite, or with no effect on a finite output",
    Outcome.EDGE: "at the edge of the function's domain",
    Outcome.NOISE: "where rounding or a jump hides the slope",
}
# How closely all the elements must follow one factor for the report to name it.
FACTOR_FIT = 1e-4


@dataclass
class Findings:
    """One outcome and two slopes for each element from `start` on, or for each direction."""

    outcomes: np.ndarray
    analytic: np.ndarray
    numeric: np.ndarray
    start: int | None  # None for directions.
    culprit: Comparison | None = None  # An element that makes the directions fail.
    notes: list[str] = field(default_factory=list)

    def count(self, *outcomes: Outcome) -> int:
        return int(np.isin(self.outcomes, outcomes).sum())

    def entry(self, given: CheckedInput, loss: Loss) -> InputReport:
        checked, failed = self.count(Outcome.PASSED, Outcome.FAILED), self.count(Outcome.FAILED)
        among = np.flatnonzero(self.outcomes == (Outcome.FAILED if failed else Outcome.PASSED))
        analytic, numeric = self.analytic[among], self.numeric[among]
        absolute = np.abs(analytic - numeric)
        relative = np.where(absolute == 0, 0, absolute / (np.abs(analytic) + np.abs(numeric)))

        def worst(errors: np.ndarray) -> Comparison | None:
            if self.culprit or not among.size:
                return self.culprit
            at = int(np.argmax(errors))  # NaN comes first.
            index = None if self.start is None else given.index(self.start + int(among[at]))
            return Comparison(index, float(analytic[at]), float(numeric[at]))

        notes = [self._pattern(loss) if failed else "", *self.notes, self._skips()]
        skipped = self.outcomes.size - checked
        note = " ".join(filter(None, notes))
        return InputReport(checked, skipped, failed, worst(absolute), worst(relative), note)

    def _skips(self) -> str:
        reasons = [f"{n} {why}" for outcome, why in SKIPPED.items() if (n := self.count(outcome))]
        return f"Skipped: {'; '.join(reasons)}." if reasons else ""

    def _pattern(self, loss: Loss) -> str:
        """Name a simple relation between the wrong gradient and the right one, if there is one."""
        compared = self.outcomes <= Outcome.FAILED
        analytic, numeric = self.analytic[compared], self.numeric[compared]
        if loss.has_nan:
            return "The forward function gives NaN for these inputs."
        if not (np.isfinite(analytic).all() and np.isfinite(numeric).all()):
            return "The gradient holds NaN." if np.isnan(analytic).any() else ""
        if not analytic.any():
            return "The gradient is zero everywhere that was checked."
        peak = np.argmax(np.abs(numeric))
        factor = analytic[peak] / numeric[peak]
        misfit = np.abs(analytic - factor * numeric).max() / np.abs(analytic).max()
        if not misfit < FACTOR_FIT * min(1.0, 100 * abs(factor - 1)):
            return ""
        if abs(factor + 1) < FACTOR_FIT:
            return "The gradient is the right one negated."
        if np.count_nonzero(numeric) < 2:
            return ""
        inverse = f" (1/{1 / factor:.6g})" if 0 < factor < 1 else ""
        ignored = loss.outputs == 1 and abs(factor * loss.first_weight - 1) < FACTOR_FIT
        cause = ", as if it ignored its upstream" if ignored else ""
        return f"The gradient is the right one times a constant, {factor:.6g}{inverse}{cause}."
