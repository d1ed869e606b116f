"""The gradients that are on trial, flat and in float64, or the reason why one is unusable."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.gradients.inputs import CheckedInput, is_float
from tvmops.check.gradients.loss import Loss
from tvmops.check.gradients.subject import CheckedFunction


@dataclass(frozen=True)
class Unusable:
    reason: str


def analytic_gradients(
    subject: CheckedFunction, loss: Loss
) -> dict[CheckedInput, np.ndarray | Unusable]:
    found = {
        given: _flat(given, gradient)
        for given, gradient in zip(subject.inputs, loss.gradients(), strict=True)
        if gradient is not None or not given.may_lack_gradient
    }
    usable = {given: flat for given, flat in found.items() if isinstance(flat, np.ndarray)}
    if loss.has_infinity and any(np.isnan(flat).any() for flat in usable.values()):
        # An infinite slope times the weight 0 of an infinite output is a NaN of the check's making.
        for given, gradient in zip(subject.inputs, loss.gradients(all_outputs=True), strict=True):
            if given in usable:
                other = np.ravel(gradient)
                made = np.isnan(usable[given]) & np.isinf(other)
                found[given] = np.where(made, other, usable[given])
    return found


def _flat(given: CheckedInput, gradient: Any) -> np.ndarray | Unusable:
    if gradient is None:
        return Unusable(
            "Its gradient is missing. If it is meant to have none, leave it out with wrt."
        )
    try:
        array = np.asarray(gradient)
    except (TypeError, ValueError):
        return Unusable("Its gradient cannot be read as an array of numbers.")
    if not (is_float(array) or array.dtype.kind in "iub"):
        return Unusable(f"Its gradient is {array.dtype.name}, but must hold real numbers.")
    if array.shape != given.value.shape:
        return Unusable(
            f"Its gradient has shape {array.shape}, but must have shape {given.value.shape}."
        )
    return np.asarray(array, np.float64).reshape(-1)
