"""Explains why a kernel refused its data, from the one number in which it reports the first fault.

That number is FIRST - (position * CHECKS + check), so that a maximum finds it. For a loss, the
check is the place of the input at fault. Otherwise it is a place in `CallSpec.bounds`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.call_spec import Bound
from tvmops.runtime.plan import Plan, scalars_of
from tvmops.runtime.shapes import result_shape
from tvmops.runtime.signature import UPSTREAM, Signature

FIRST = 1 << 62
CHECKS = 1 << 10
LARGEST_PROBABILITY = 1.01  # Leaves room for the rounding of a 16-bit softmax.


def decoded(fault: int) -> tuple[int, int]:
    """Return a fault's position, and the number of its check."""
    return divmod(FIRST - fault, CHECKS)


def explain(
    signature: Signature, plan: Plan, arrays: Mapping[str, np.ndarray], fault: int
) -> InvalidArgumentError:
    position, check = decoded(fault)
    if not signature.is_loss:
        problem = _index(plan.variant.spec.bounds[check], signature, plan, arrays, position)
    elif (spec := signature.inputs[check]).probabilities:
        problem = _probability(spec.name, arrays[spec.name], plan.options["axis"], position)
    else:
        (classes,) = plan.sizes.axes[spec.axes[-1]]
        ignored, scores = plan.options["ignore_index"], signature.inputs[0].name
        problem = bad_label(spec.name, arrays[spec.name], position, scores, classes, ignored)
    return InvalidArgumentError(f"{signature.name}: {problem}.")


def check_fits(operator: str, name: str, array: Any) -> None:
    if array.size and int(array.max()) >= 2**63:
        raise InvalidArgumentError(
            f"{operator}: {_element(name, array, int(array.argmax()))}, but the body sees int64, "
            "so it must be under 2^63. To pass its bits, view the array as int64."
        )


def bad_label(
    name: str, labels: Any, position: int, scores: str, classes: int, ignored: int
) -> str:
    allowed = f"from 0 to {classes - 1}, or " if classes else ""
    return (
        f"{_element(name, labels, position)}, but {scores} has {classes} "
        f"class{'' if classes == 1 else 'es'}, so a label must be {allowed}ignore_index ({ignored})"
    )


def _element(name: str, array: Any, position: int) -> str:
    at = np.unravel_index(position, array.shape)
    return f"{name}{list(map(int, at)) if at else ''} is {array[at]!s}"


def _probability(name: str, array: Any, axis: int, position: int) -> str:
    classes, inner = array.shape[axis], math.prod(array.shape[axis % array.ndim + 1 :])
    row, column = divmod(position, classes)
    element = _element(name, array, (row // inner * classes + column) * inner + row % inner)
    return (
        f"{element}, but a probability must be from 0 to 1. For logits, use "
        "softmax_with_cross_entropy"
    )


def _index(
    bound: Bound, signature: Signature, plan: Plan, arrays: Mapping[str, np.ndarray], position: int
) -> str:
    if bound.target.startswith(UPSTREAM):
        return "the gradient function reads outside upstream. Guard the read with te.if_then_else"
    scalars = scalars_of(signature, plan.sizes, plan.options)
    size = math.prod(result_shape([bound.axis], plan.sizes.axes, scalars))
    named = bound.axis in signature.axes and not bound.axis.isdigit()
    axis = f"{bound.axis.lstrip('*')} = {size}" if named else f"an axis of size {size}"
    axis = f"{bound.target} has {axis}"
    allowed = f"an index must be from 0 to {size - 1}" if size else "no index is valid"
    if bound.source is None:
        return (
            f"the declaration reads outside {bound.target}: {axis}, so {allowed}. Guard the read "
            "with te.if_then_else"
        )
    element = _element(bound.source, arrays[bound.source], position)
    reason = ", but" if bound.direct else f", which gives an index outside {bound.target}:"
    return f"{element}{reason} {axis}, so {allowed}"
