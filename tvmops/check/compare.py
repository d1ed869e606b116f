"""Measures a call's error against the reference, as a share of the error that is allowed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.compiler.declaration import Declared
from tvmops.runtime.dtypes import compute_type
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options

# A loss may be off by this times max(1, |exact|), and any other element by this times the summed
# magnitudes of its terms.
LOSS_TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
ELEMENT_TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
# A 16-bit result adds one rounding: relative, and absolute among the smallest numbers.
_ROUNDING = {"float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 0.0)}
# A probability that underflows is lost, even if later factors would have lifted it this far.
_UNDERFLOW_MARGIN = 2.0**12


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


def errors(
    operator: Operator[...],
    declared: Declared[...],
    inputs: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    upstream: Any = 1.0,
) -> dict[str, float]:
    """Return `share_of_limit` for the plain call, the fused value, and each input's gradient."""
    specs = declared._signature.inputs
    real = compute_type(inputs[specs[0].name].dtype.name)
    floats = [name for name, array in inputs.items() if array.dtype.kind not in "iu"]
    wrt = tuple(spec.name for spec in specs if spec.differentiable and spec.name in floats)
    arguments: dict[str, Any] = dict.fromkeys(spec.name for spec in specs)
    arguments |= {n: a.astype(np.float64) if n in floats else a for n, a in inputs.items()}
    arguments |= check_options(declared._signature, options)

    exact = declared._parts["reference"](**arguments)
    limit = LOSS_TOLERANCE[real] * np.maximum(1, np.abs(exact))
    value, gradients = operator.value_and_grad(**inputs, **options, wrt=wrt, upstream=upstream)
    shares = {
        "value": share_of_limit(operator(**inputs, **options), exact, limit),
        "fused value": share_of_limit(value, exact, limit),
    }
    terms = declared._parts["gradient_terms"](upstream, **arguments)
    for name, gradient in zip(wrt, gradients, strict=True):
        dtype = inputs[name].dtype.name
        narrowest = min(real, compute_type(dtype))
        relative, absolute = _ROUNDING.get(dtype, (0.0, 0.0))
        with np.errstate(invalid="ignore"):
            exact = sum(terms[name])
            limit = ELEMENT_TOLERANCE[narrowest] * sum(map(np.abs, terms[name])) + relative * abs(
                exact
            )
        limit += absolute + _UNDERFLOW_MARGIN * np.finfo(narrowest).tiny
        shares[f"gradient of {name}"] = share_of_limit(gradient, exact, limit)
    return shares
