"""Checks an input one element at a time."""

import math

import numpy as np

from tvmops.check.gradients.findings import Findings
from tvmops.check.gradients.inputs import CheckedInput
from tvmops.check.gradients.lines import ElementLine, element_rungs
from tvmops.check.gradients.loss import Loss
from tvmops.check.gradients.progress import ProgressDisplay
from tvmops.check.gradients.settings import Settings
from tvmops.check.gradients.verdict import Judge, Outcome, Verdict


def check_element(
    loss: Loss, judge: Judge, flat: np.ndarray, element: int, analytic: float
) -> Verdict:
    line = ElementLine(loss, flat, element)
    if math.isfinite(line.size):
        return judge.verdict(line, analytic)
    # A NaN that the function never reads, as in an ignored row, is no fault of the gradient.
    nan = math.isnan(analytic) or (math.isnan(line.size) and loss.has_nan)
    return Verdict(Outcome.FAILED if nan else Outcome.INFINITE)


def check_elements(
    loss: Loss,
    given: CheckedInput,
    gradient: np.ndarray,
    settings: Settings,
    progress: ProgressDisplay,
) -> Findings:
    span, judge = settings.span(gradient.size), Judge.of(settings, loss, gradient)
    flat, analytic = given.flat[span], gradient[span]
    outcomes, numeric = np.full(flat.size, Outcome.PASSED, np.int8), np.empty(flat.size)
    for block in progress.blocks(flat.size):
        rungs = element_rungs(loss, flat[block], settings.step)
        numeric[block] = rungs.slope
        for at in block.start + np.flatnonzero(~judge.passes_at_once(loss, rungs, analytic[block])):
            outcomes[at], numeric[at], _ = check_element(loss, judge, flat, at, analytic.item(at))
    return Findings(outcomes, analytic, numeric, span.start)
