"""Stages that the operators on rows share."""

from collections.abc import Callable
from typing import Any

from tvmops.codegen.toolchain import te

Tensor = Any  # A TE tensor or expression in a declaration, and an array in a call.

LARGEST = 1e30  # Of an option that scales: float32 then holds its reciprocal too.

ALONG_AXIS: dict[str, Any] = {
    "x": "*rows classes",
    "axis": {"kind": "axis"},
    "result": "*rows classes",
}


def over(reducer: Callable[..., Tensor], size: Any, term: Callable[[Any], Tensor]) -> Tensor:
    along = te.reduce_axis((0, size))
    return reducer(term(along), along)


def row_sum(like: Tensor, term: Callable[[Tensor, Tensor], Tensor], name: str) -> Tensor:
    c = te.reduce_axis((0, like.shape[1]), "c")
    return te.compute(like.shape[:1], lambda r: te.sum(term(r, c), c), name)


def below_peak(x: Tensor) -> Tensor:
    """Return x less its row's maximum, whose exp cannot overflow."""
    k = te.reduce_axis((0, x.shape[1]), "c")
    peak = te.compute(x.shape[:1], lambda r: te.max(x[r, k], k), "peak")
    return te.compute(x.shape, lambda r, c: x[r, c] - peak[r], "gap")
