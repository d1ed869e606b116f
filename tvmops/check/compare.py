"""Measures a call's error, as a share of the error that is allowed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.check.case import Case
from tvmops.check.oracles import oracle_for
from tvmops.compiler.declaration import Declared
from tvmops.runtime.operator import Operator


def share_of_limit(found: Any, exact: Any, limit: Any) -> float:
    """Return the worst error over its limit, so that 1 or less passes. NaN and inf must match."""
    found, exact = np.asarray(found), np.asarray(exact)
    if found.shape != exact.shape:
        return np.inf
    with np.errstate(all="ignore"):
        rounded, found = (
            a.astype(np.float64) for a in (exact.astype(np.float64).astype(found.dtype), found)
        )
        same = (found == rounded) | (np.isnan(found) & np.isnan(exact))
        shares = np.where(same, 0, np.abs(found - exact) / limit)
    return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max(initial=0))


def one_pass(operator: Operator[...], case: Case) -> dict[str, float]:
    """Return `share_of_limit` for the plain call, the fused value, and each fused gradient."""
    arguments = {**case.inputs, **case.options}
    found = {"value": (operator(**arguments), case.value)}
    if wrt := tuple(case.gradients):
        value, gradients = operator.value_and_grad(**arguments, wrt=wrt, upstream=case.upstream)
        found["fused value"] = value, case.value
        for name, gradient in zip(wrt, gradients, strict=True):
            found[f"gradient of {name}"] = gradient, case.gradients[name]
    return {what: share_of_limit(a, e.value, e.limit) for what, (a, e) in found.items()}


def two_pass(operator: Operator[...], case: Case, wrt: tuple[str, ...]) -> dict[str, float]:
    """Hold the results of `vjp` to the same limits as the fused ones, so that the two agree."""
    value, pullback = operator.vjp(**case.inputs, **case.options, wrt=wrt)
    found = {"two-pass value": (value, case.value)}
    for name, gradient in zip(wrt, pullback(case.upstream), strict=True):
        found[f"two-pass gradient of {name}"] = gradient, case.gradients[name]
    return {what: share_of_limit(a, e.value, e.limit) for what, (a, e) in found.items()}


def errors(
    operator: Operator[...],
    declared: Declared[...],
    inputs: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    upstream: Any = 1.0,
) -> dict[str, float]:
    """Return `one_pass` for a call that is given by its arguments."""
    case = oracle_for(declared).case(inputs, options, lambda shape: upstream)
    return one_pass(operator, case)
