"""Checks an operator's tangents against its gradients, and theirs against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.check.case import Case
from tvmops.check.gradients.run import check_grad
from tvmops.errors import GradientError, InvalidArgumentError
from tvmops.runtime.derived import Tangent
from tvmops.runtime.differentiable import as_tuple
from tvmops.runtime.operator import Operator

_ROUNDING = 1e-10  # Of the summed sizes of a product's terms, in float64.


def check_derivatives(
    operator: Operator[...], placed: Callable[[Any], Any], case: Case, directions: int, seed: int
) -> None:
    """Raise GradientError. `placed` gives an operator as it runs on the device that is checked."""
    name, rng, wrt = operator.__name__, np.random.default_rng(seed), tuple(case.gradients)
    tangents = {each: rng.normal(size=case.inputs[each].shape) for each in wrt}
    specs, tangent = Tangent.inputs(operator._signature), placed(operator._derive(Tangent()))
    arguments = {**case.inputs, **{specs[n].name: t for n, t in tangents.items()}, **case.options}

    # The upstream's product with the tangent is the gradient's with the direction.
    pairs = zip(as_tuple(case.upstream), as_tuple(tangent(**arguments)), strict=True)
    forward = [u * moved for u, moved in pairs if u is not None and moved.dtype.kind == "f"]
    reverse = [case.gradients[each].value * own for each, own in tangents.items()]
    limit = sum(np.sum(case.gradients[each].limit * abs(own)) for each, own in tangents.items())
    limit += _ROUNDING * sum(np.sum(abs(terms)) for terms in (*forward, *reverse))
    found, expected = (sum(map(np.sum, side)) for side in (forward, reverse))
    if not abs(found - expected) <= limit:
        raise GradientError(
            f"{name}: for {case}, the tangent's product with the upstream is {found}, but the "
            f"gradient gives {expected}."
        )
    try:
        check_grad(tangent, (), arguments, wrt=wrt, directions=directions, seed=seed)
    except GradientError as error:
        problem = f"{name}: for {case}, the second derivative is wrong:\n{error}"
        raise GradientError(problem, error.report) from None
    except InvalidArgumentError:  # Its tangent is all kinks or noise at this point.
        pass
