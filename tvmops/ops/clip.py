"""Clipping to a range."""

import math
from typing import Any

import numpy as np

from tvmops.compiler.declaration import declare, part
from tvmops.compiler.toolchain import te


@declare(x="", low={"at_most": "high"})
def clip(x: Any, *, low: float, high: float) -> Any:
    """min(max(x, low), high) for each element. NaN stays NaN.

    The gradient passes where `low <= x <= high`, and is 0 elsewhere.
    """
    beyond = te.if_then_else(x < low, low, te.if_then_else(x > high, high, math.nan))
    return te.if_then_else(te.all(low <= x, x <= high), x, beyond)


@clip.reference
def _reference(x: Any, *, low: float, high: float) -> Any:
    return np.clip(x, low, high)


@part(clip, "settings")
def _settings() -> list[dict[str, Any]]:
    return [{"low": -0.5, "high": 1.0}, {"low": -math.inf, "high": 0.25}]


@clip.peer("torch")
def _torch(torch: Any, x: Any, *, low: float, high: float) -> Any:
    return torch.clamp(x, low, high)


@clip.peer("jax")
def _jax(jax: Any, x: Any, *, low: float, high: float) -> Any:
    return jax.numpy.clip(x, low, high)
