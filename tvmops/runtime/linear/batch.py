"""Which rows count, and by how much: all that a reduction needs to know beyond one chunk."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.runtime.differentiable import Arrays
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.linear.products import Products
from tvmops.runtime.linear.signature import LABELS, NAME, WEIGHT, LinearCall, check_label_range


@dataclass(frozen=True)
class Batch:
    """The result is `scale` times the loss of each of `rows`, with these labels and weights."""

    rows: Any  # Flat positions. On a GPU they are all there, as finding the others would wait.
    labels: Any  # Flat, or None for soft ones.
    weight: Any
    scale: Any  # A float, or an array of no axes.


def batch_of(products: Products, call: LinearCall, arrays: Arrays) -> Batch:
    backend, xp = products.backend, products.library
    count, mean = math.prod(call.rows), call.options["reduction"] == "mean"
    rows = xp.arange(count, device=arrays[0].device)
    weight = None if arrays[WEIGHT] is None else backend.readable(arrays[WEIGHT], call.real)
    if not call.hard:
        return Batch(rows, None, weight, 1 / max(count, 1) if mean else 1.0)

    labels, ignored = (
        backend.readable(arrays[LABELS], np.dtype(INDEX)),
        call.options["ignore_index"],
    )
    if backend.gpu is None:
        given = backend.numpy(arrays[LABELS])
        check_label_range(NAME, call.classes, ignored, given, backend.numpy(labels))
    labels, scale = labels.reshape(count), 1.0
    if mean:
        counted = xp.clip(xp.sum(labels != ignored, dtype=xp.float64), 1, None)
        scale = 1 / counted
    if mean and weight is not None and call.classes:
        # The entropy is divided by the total weight, and z_loss by the count. With the weights
        # scaled to average 1, the count serves for both.
        picked = xp.where(labels != ignored, weight[xp.clip(labels, 0, call.classes - 1)], 0)
        mass = xp.sum(picked, dtype=xp.float64)
        labels = xp.where(mass == 0, ignored, labels)
        wide = backend.readable(weight, np.dtype(np.float64))
        weight = backend.readable(wide * (counted / xp.where(mass == 0, 1, mass)), call.real)
    return Batch(rows if backend.gpu else rows[labels != ignored], labels, weight, scale)
