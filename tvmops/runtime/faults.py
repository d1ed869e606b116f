"""Explains why a kernel refused its data. Kernels only count bad values; this finds the first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.shapes import Sizes
from tvmops.runtime.signature import Signature


def explain(
    signature: Signature, arrays: Mapping[str, np.ndarray], options: Mapping[str, Any], sizes: Sizes
) -> InvalidArgumentError:
    """Return the error for a label that is neither a class nor ignore_index."""
    spec = next(spec for spec in signature.inputs if spec.kind == "labels")
    labels, ignored = arrays[spec.name], options["ignore_index"]
    (classes,) = sizes.axes[spec.axes[-1]]
    bad = ((labels < 0) | (labels >= classes)) & (labels != ignored)
    position = np.unravel_index(np.argmax(bad), labels.shape)
    where = f"[{', '.join(map(str, position))}]" if position else ""
    allowed = f"from 0 to {classes - 1}, or " if classes else ""
    return InvalidArgumentError(
        f"{signature.name}: {spec.name}{where} is {labels[position]}, but "
        f"{signature.inputs[0].name} has {classes} class{'' if classes == 1 else 'es'}, "
        f"so a label must be {allowed}ignore_index ({ignored})."
    )
