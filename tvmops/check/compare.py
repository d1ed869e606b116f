"""Measures a call's error, as a share of the error that is allowed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.check.case import Case, named
from tvmops.check.limits import Exact
from tvmops.check.on_gpu import OnGpu
from tvmops.check.oracles import oracle_for
from tvmops.frontend.declaration import Declared
from tvmops.runtime.backend import Shape
from tvmops.runtime.operator import Operator


def share_of_limit(found: Any, exact: Any, limit: Any) -> float:
    """Return the worst error over its limit, so that 1 or less passes. NaN and inf must match."""
    if np.shape(found) != np.shape(exact):
        return np.inf
    return float(_shares(np.asarray(found), np.asarray(exact), limit).max(initial=0))


def _shares(found: np.ndarray, exact: np.ndarray, limit: Any) -> np.ndarray:
    if found.dtype.kind in "biu" or exact.dtype.kind in "biu":
        return np.where((found == exact) | np.isinf(limit), 0, np.inf)
    with np.errstate(all="ignore"):
        rounded, found = (
            a.astype(np.float64) for a in (exact.astype(np.float64).astype(found.dtype), found)
        )
        same = (found == rounded) | (np.isnan(found) & np.isnan(exact))
        shares = np.where(same, 0, np.abs(found - exact) / limit)
    return np.nan_to_num(shares, nan=np.inf, posinf=np.inf)


def _measured(results: Mapping[str, tuple[Any, Exact]]) -> dict[str, float]:
    """Return each result's share by its name, to which a failure adds its worst element."""
    measured = {}
    for what, (found, exact) in results.items():
        found, wanted = np.asarray(found), np.asarray(exact.value)
        share = share_of_limit(found, wanted, exact.limit)
        if share > 1 and found.shape == wanted.shape:
            at = np.unravel_index(_shares(found, wanted, exact.limit).argmax(), found.shape)
            place = f" at {list(map(int, at))}" if at else ""
            expected = wanted[at].item() if wanted.dtype.kind in "biu" else float(wanted[at])
            what += f" ({found[at]!s}{place}, where {expected} is expected)"
        measured[what] = share
    return measured


def _paired(word: str, value: Any, case: Case) -> dict[str, tuple[Any, Exact]]:
    found = named(word, value)
    return {name: (found[name], exact) for name, exact in named(word, case.value).items()}


def one_pass(operator: Operator[...], case: Case) -> dict[str, float]:
    """Return `share_of_limit` for the plain call, the fused value, and each fused gradient."""
    arguments = {**case.inputs, **case.options}
    found = _paired("value", operator(**arguments), case)
    if wrt := tuple(case.gradients):
        value, gradients = operator.value_and_grad(**arguments, wrt=wrt, upstream=case.upstream)
        found |= _paired("fused value", value, case)
        for name, gradient in zip(wrt, gradients, strict=True):
            found[f"gradient of {name}"] = gradient, case.gradients[name]
    return _measured(found)


def two_pass(operator: Operator[...], case: Case, wrt: tuple[str, ...]) -> dict[str, float]:
    """Hold the results of `vjp` to the same limits as the fused ones, so that the two agree."""
    value, pullback = operator.vjp(**case.inputs, **case.options, wrt=wrt)
    found = _paired("two-pass value", value, case)
    for name, gradient in zip(wrt, pullback(case.upstream), strict=True):
        found[f"two-pass gradient of {name}"] = gradient, case.gradients[name]
    return _measured(found)


def errors(
    operator: Operator[...],
    declared: Declared[...],
    inputs: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    upstream: Any = 1.0,
) -> dict[str, float]:
    """Return `one_pass` for a call that is given by its arguments."""

    def upstream_for(shape: Shape, number: int, count: int) -> Any:
        return upstream[number] if isinstance(upstream, tuple) else upstream

    oracle = oracle_for(declared)
    case = oracle.case(inputs, options, upstream_for)
    return one_pass(operator, oracle.on_gpu(case) if isinstance(operator, OnGpu) else case)
