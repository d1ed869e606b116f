"""The parameters of `linear_cross_entropy`, and the checks of a call."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime.backend import Layouts, Shape
from tvmops.runtime.dtypes import INDEX, compute_type
from tvmops.runtime.faults import bad_label
from tvmops.runtime.options import check_options
from tvmops.runtime.plan import check_differentiable
from tvmops.runtime.shapes import check_labels, match_axes, match_types
from tvmops.runtime.signature import Input, Option, Signature

NAME = "linear_cross_entropy"
HIDDEN, MATRIX, LABELS, BIAS, WEIGHT, PRIOR = range(6)

_DOC = """The softmax cross-entropy of `hidden @ matrix.T + bias`, without holding all the logits.

`hidden` is (..., features), `matrix` is (classes, features), and these two and `bias` have
gradients. `labels` and the other options are those of `softmax_with_cross_entropy`.

The rows go through the array library's matrix product in chunks, whose working memory is at most
`chunk_bytes`, or that of one row. The default is 96 MiB, or 2 bytes for each element of a larger
matrix. For "sum" and "mean", the forward pass also works out the gradients that will be needed.
"""


def signature_for(loss: Signature) -> Signature:
    """Return the plain loss's parameters, with the linear layer's in place of logits and axis."""
    _, labels, *tables = loss.inputs
    hidden, matrix = (
        Input("hidden", ("*rows", "features")),
        Input("matrix", ("classes", "features")),
    )
    bias = Input("bias", ("classes",), optional=True, keyword=True)
    options = [option for option in loss.options if option.kind != "axis"]
    return Signature(
        NAME,
        _DOC,
        (hidden, matrix, labels, bias, *tables),
        (Option("chunk_bytes", "int", optional=True), *options),
        ("*rows",),
    )


@dataclass(frozen=True)
class LinearCall:
    """A checked call. `real` is the type of the logits, the result and the gradients' sums."""

    rows: Shape
    features: int
    classes: int
    hard: bool
    real: np.dtype
    options: dict[str, Any]

    @property
    def result_shape(self) -> Shape:
        return self.rows if self.options["reduction"] == "none" else ()


def check(signature: Signature, layouts: Layouts, given: dict[str, Any], wrt: Shape) -> LinearCall:
    options = check_options(signature, given)
    if options["chunk_bytes"] is not None and options["chunk_bytes"] < 1:
        raise InvalidArgumentError(
            f"{NAME}: chunk_bytes is {options['chunk_bytes']}, but must be a positive number of "
            "bytes, or None."
        )
    present = {s.name: found for s, found in zip(signature.inputs, layouts, strict=True) if found}
    types = match_types(signature, {name: dtype for name, (_, dtype) in present.items()})
    for position in wrt:
        if position not in (HIDDEN, MATRIX, BIAS):
            raise UnsupportedError(
                f"{NAME}: {signature.inputs[position].name} has no gradient. There are gradients "
                "for hidden, matrix and bias."
            )
        check_differentiable(signature, signature.inputs[position], types)
    shapes = {name: shape for name, (shape, _) in present.items()}
    labels = shapes.pop("labels")
    axes = match_axes(signature, shapes).axes
    rows, (features,), (classes,) = axes["*rows"], axes["features"], axes["classes"]
    check_labels(
        NAME, signature.inputs[LABELS], labels, types["labels"], (*rows, classes), len(rows)
    )
    real = np.dtype(compute_type(types["hidden"]))
    return LinearCall(rows, features, classes, types["labels"] == INDEX, real, options)


def check_label_range(
    operator: str, classes: int, ignore_index: int, given: np.ndarray, labels: np.ndarray
) -> None:
    """Refuse a bad label before any work, and by its place in the whole batch."""
    bad = np.flatnonzero(((labels < 0) | (labels >= classes)) & (labels != ignore_index))
    if bad.size:
        problem = bad_label("labels", given, int(bad[0]), "matrix", classes, ignore_index)
        raise InvalidArgumentError(f"{operator}: {problem}.")
