"""Makes valid inputs for an operator, at any shape, from its own samples."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.compiler.declaration import Declared
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.dtypes import FLOATS, numpy_type


def make_inputs(
    operator: Declared[...],
    rng: np.random.Generator,
    shape: tuple[int, ...],
    dtype: str,
    extra: Mapping[str, str | None],
    axis: int = -1,
) -> dict[str, Any]:
    """Return C-contiguous inputs by name, of which the first has `shape` and `dtype`.

    `extra` names the optional inputs to include, and any input's type, as `--with` does.
    """
    signature = operator._signature
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(
            f"{signature.name}: axis is {axis}, but the shape is {shape}, so axis must be from "
            f"{-len(shape)} to {len(shape) - 1}."
        )
    classes, rows = shape[axis], tuple(np.delete(shape, axis).tolist())
    sizes = {"rows": math.prod(rows), "classes": classes}
    samples = operator._parts["samples"](rng, sizes, numpy_type(dtype))
    inputs = {}
    for spec in signature.inputs:
        if spec.optional and spec.name not in extra:
            continue
        array, wanted = samples[spec.name], extra.get(spec.name)
        if spec.kind == "labels" and wanted in FLOATS:
            array = rng.random((sizes["rows"], classes), np.float32) + np.float32(0.01)
            array /= array.sum(1, keepdims=True)
        if spec.axes[0].startswith("*"):
            array = array.reshape(rows + array.shape[1:])
            array = np.moveaxis(array, -1, axis) if array.ndim == len(shape) else array
        inputs[spec.name] = np.asarray(array, numpy_type(wanted) if wanted else None, order="C")
    return inputs
