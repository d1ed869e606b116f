"""The best slope that a ladder of steps can give, and how far it can be trusted.

Nothing here sees the analytic gradient, so refinement cannot lean towards a wrong one.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from tvmops.check.gradients.lines import Line, Rung
from tvmops.check.gradients.loss import EPSILON

# Between steps. With a power of two, neighbouring rungs would round alike and hide their noise.
RATIO = 4.3
COARSEST = 0.3
# Noise is estimated from a few samples, so it may be this many times what they show.
MARGIN = 8
# What cancellation inside a function may plausibly leave, for values of size 1.
HIDDEN_ROUNDING = 64 * EPSILON
# The same for a function that computes in float32. A larger jump is the function's own.
NARROW_ROUNDING = 1e-6
# Under this step, the truncation that extrapolation leaves is smaller than rounding.
TRUNCATION_FREE = 1e-3


class SlopeEstimate(NamedTuple):
    slope: float
    error: float  # How far the true slope may be from it.
    bend: float  # By how much the slopes to the two sides differ.
    bend_error: float
    step: float


def extrapolate(fine: Rung, coarse: Rung) -> tuple[float, float]:
    """Return the slope and the bend at step 0, without their leading terms in the step."""
    ratio = coarse.step / fine.step
    return (
        fine.slope + (fine.slope - coarse.slope) / (ratio * ratio - 1),
        fine.bend + (fine.bend - coarse.bend) / (ratio - 1),
    )


def hidden_rounding(line: Line, moved: float) -> float:
    return HIDDEN_ROUNDING * max(1.0, line.size, moved)


def refine(line: Line, step: float) -> SlopeEstimate | None:
    """Return None if too few steps stay in the function's domain."""
    rungs = _ladder(line, step)
    if len(rungs) < 3:
        return None
    still = len(list(takewhile(lambda rung: rung.still, rungs)))
    if _is_flat(line, rungs, still):
        reach = rungs[still - 1].step
        rounding = max(MARGIN * EPSILON * line.loss.typical, hidden_rounding(line, 0.0))
        return SlopeEstimate(0.0, rounding / reach, 0.0, 0.0, reach)

    limits = [extrapolate(fine, coarse) for fine, coarse in pairwise(rungs)]
    changes = [(abs(a[0] - b[0]), abs(a[1] - b[1])) for a, b in pairwise(limits)]
    noise = MARGIN * _noise(line, rungs, changes, still)
    estimates, low, high = [], -math.inf, math.inf
    for rung, (slope, bend), (drift, bend_drift) in zip(rungs, limits, changes, strict=False):
        blur = noise / rung.step + HIDDEN_ROUNDING * abs(slope)
        error = blur + 2 * drift
        # A larger step has less noise, but counts only while it agrees with all the smaller ones.
        low, high = max(low, slope - error), min(high, slope + error)
        if low > high:
            break
        estimates.append(SlopeEstimate(slope, error, abs(bend), 4 * (blur + bend_drift), rung.step))
    return min(estimates, key=lambda estimate: estimate.error)


def _ladder(line: Line, step: float) -> list[Rung]:
    """Return rungs from the finest step up to the coarsest, or to the edge of the domain."""
    finest, coarsest = line.finest(), max(COARSEST * line.unit, step)
    powers = range(
        math.ceil(math.log(finest / step, RATIO)), math.floor(math.log(coarsest / step, RATIO)) + 1
    )
    rungs = (line.rung(step * RATIO**power) for power in powers)
    return [rung for rung in takewhile(lambda rung: rung is not None, rungs) if rung]


def _is_flat(line: Line, rungs: Sequence[Rung], still: int) -> bool:
    """Tell a function that is constant near the point from one whose change is rounded away."""
    if still in (0, len(rungs)):
        return bool(still)
    first, later = rungs[still], rungs[min(still + 2, len(rungs) - 1)]
    jump = max(abs(first.ahead), abs(first.behind))
    # Rounding cannot let one side move by several times its first jump while the other stays.
    one_sided = 0 in (later.ahead, later.behind) and abs(later.ahead + later.behind) > RATIO * jump
    return one_sided or jump > NARROW_ROUNDING * max(1.0, line.size, first.moved)


def _noise(
    line: Line, rungs: Sequence[Rung], changes: Sequence[tuple[float, float]], still: int
) -> float:
    """Return the rounding in a value of the loss, as predicted and as measured.

    What extrapolation leaves unexplained is noise at the finest steps that move the loss. At
    larger ones it may be a kink or curvature, and counts only if rounding could be that large.
    """
    moved = max(rung.moved for rung in rungs)
    plausible = hidden_rounding(line, moved)
    noise = EPSILON * moved
    for position, (rung, change) in enumerate(zip(rungs, changes, strict=False)):
        unexplained = max(change) * rung.step
        fine = rung.step < TRUNCATION_FREE * line.unit
        if position < still + 2 or (fine and unexplained < plausible):
            noise = max(noise, unexplained)
    return noise
