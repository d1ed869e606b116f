"""`check_grad`: compares a function's gradient with its finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tvmops.check.gradients.analytic import Unusable, analytic_gradients
from tvmops.check.gradients.directions import check_directions
from tvmops.check.gradients.elements import check_elements
from tvmops.check.gradients.loss import Loss
from tvmops.check.gradients.progress import ProgressDisplay
from tvmops.check.gradients.report import GradientReport, InputReport
from tvmops.check.gradients.settings import Settings, invalid
from tvmops.check.gradients.subject import CheckedFunction, lacks_float64, make_subject
from tvmops.check.gradients.verdict import Outcome
from tvmops.errors import GradientError, UnavailableError


def check_grad(
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    wrt: str | int | Sequence[str | int] | None = None,
    index_range: tuple[float, float] = (0.0, 1.0),
    loss: Literal["random", "sum", "mean"] = "random",
    step: float = 1e-5,
    max_rel_error: float = 1e-5,
    min_abs_error: float = 1e-6,
    directions: int | None = None,
    seed: int = 0,
) -> GradientReport:
    """Compare a gradient with central differences in float64, and return a report.

    `forward` is an operator, or any NumPy function if `backward(upstream, *args)` is given, which
    returns one gradient, or None, for each argument. The inputs are never changed. A mismatch
    raises `GradientError`, whose `report` is the same report.

    `wrt` picks inputs by name, by position, or with one boolean for each argument; the default is
    every differentiable one. `index_range` picks a fraction of each one's flat elements. `loss`
    makes one number of the outputs: their "sum", their "mean", or a "random" weighting from `seed`.

    An element fails when `|a - n| / (|a| + |n|) > max_rel_error` and `|a - n| >= min_abs_error`.
    The latter shrinks with a gradient whose largest entry is under 1. `step` is refined before an
    element fails. One that is infinite, at a kink or at the edge of the domain is skipped.

    `directions=N` checks N random directional derivatives of each input in place of its elements.
    """
    settings = Settings(index_range, loss, step, max_rel_error, min_abs_error, directions, seed)
    subject = make_subject(forward, args, kwargs, backward, wrt)
    try:
        with np.errstate(all="ignore"):  # Steps leave the domain on purpose.
            entries = _compare(subject, settings)
    except UnavailableError as error:
        raise lacks_float64(error) from None
    report = GradientReport(entries, subject.name, "direction" if directions else "element")
    if not report.passed:
        raise GradientError(str(report), report)
    return report


def _compare(subject: CheckedFunction, settings: Settings) -> dict[str, InputReport]:
    loss = Loss(subject, settings)
    gradients = analytic_gradients(subject, loss)
    loss.require_repeatable()
    if not gradients:
        raise invalid("backward returned no gradient, so there is nothing to compare")
    counts = {given: given.flat[settings.span(given.flat.size)].size for given in gradients}
    if not any(counts.values()):
        sizes = ", ".join(f"{given.name} has {given.flat.size}" for given in gradients)
        raise invalid(
            f"index_range {settings.index_range} holds no element ({sizes}), so there is nothing "
            "to compare"
        )
    entries, drowned = {}, []
    with ProgressDisplay(sum(counts.values())) as progress:
        for given, gradient in gradients.items():
            if isinstance(gradient, Unusable):
                count = settings.directions or max(counts[given], 1)
                entries[given.name] = InputReport(count, 0, count, None, None, gradient.reason)
                continue
            if settings.directions and counts[given]:
                findings = check_directions(subject, loss, given, gradient, settings)
            else:
                findings = check_elements(loss, given, gradient, settings, progress)
            entries[given.name] = entry = findings.entry(given, loss)
            if findings.count(Outcome.NOISE) and not entry.checked:
                drowned.append(given.name)
    if any(entry.failed or entry.skipped for entry in entries.values()):
        loss.require_repeatable()
    if not any(entry.failed for entry in entries.values()):
        _require_comparisons(entries, drowned)
    return entries


def _require_comparisons(entries: dict[str, InputReport], drowned: list[str]) -> None:
    """An input that is all kinks may stand beside one that was checked. One lost in noise not."""
    unchecked = drowned if any(entry.checked for entry in entries.values()) else list(entries)
    if unchecked:
        notes = " ".join(filter(None, (entries[name].note for name in unchecked)))
        raise invalid(
            f"nothing could be compared for {' and '.join(unchecked)}. {notes} Choose inputs at "
            "which the function is finite and smooth, and make sure that it computes in float64"
        )
