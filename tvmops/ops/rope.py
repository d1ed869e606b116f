"""Rotary position embedding."""

from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload
from tvmops.ops._rows import Tensor

_TABLE = "table_batch length rotated"


@declare_traced(x="batch heads length width", cos=_TABLE, sin=_TABLE)
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """x * cos + turned(x) * sin, where `turned` makes (-b, a) of each pair of columns (a, b).

    `x` is (batch, heads, length, width). The tables are (batch or 1, length, rotated), and columns
    from `rotated` on stay. A pair is `rotated / 2` apart, or neighbours if `interleaved`.
    """
    (batch, _, _, width), (table_batch, _, rotated) = x.shape, cos.shape
    half = rotated // 2
    te.require(te.any(table_batch == 1, table_batch == batch), "the tables' batch must be 1 or x's")
    te.require(2 * half == rotated, "the tables need an even number of columns")
    te.require(rotated <= width, "the tables may have no more columns than x")

    def element(b: Any, h: Any, t: Any, c: Any) -> Tensor:
        first, apart = (c % 2 == 0, 1) if interleaved else (c < half, half)
        turned = te.if_then_else(first, -x[b, h, t, c + apart], x[b, h, t, c - apart])
        at = te.min(b, table_batch - 1), t, c
        own = x[b, h, t, c]
        return te.if_then_else(c < rotated, own * cos[at] + turned * sin[at], own)

    return te.compute(x.shape, element, "rope")


def _formula(library: Any, x: Any, cos: Any, sin: Any, *, interleaved: bool) -> Any:
    rotated = cos.shape[2]
    own, half = x[..., :rotated], rotated // 2
    if interleaved:
        turned = library.stack([-own[..., 1::2], own[..., ::2]], -1).reshape(own.shape)
    else:
        turned = library.concatenate([-own[..., half:], own[..., :half]], -1)
    y = own * cos[:, None] + turned * sin[:, None]
    return y if rotated == x.shape[3] else library.concatenate([y, x[..., rotated:]], -1)


rope.peer("torch")(_formula)


@rope.reference
def _reference(x: Any, cos: Any, sin: Any, *, interleaved: bool) -> Any:
    return _formula(np, x, cos, sin, interleaved=interleaved)


part(rope, "settings")(lambda: [{}, {"interleaved": True}])


@part(rope, "sizes")
def _sizes() -> list[dict[str, int]]:
    names = ("batch", "heads", "length", "width", "table_batch", "rotated")
    sizes = (
        (1, 2, 0, 4, 1, 4),
        (2, 1, 3, 5, 2, 2),
        (2, 3, 4, 6, 1, 6),
        (3, 2, 37, 64, 3, 64),
        (2, 5, 9, 150, 1, 70),
    )
    return [dict(zip(names, own, strict=True)) for own in sizes]


@part(rope, "workloads")
def _workloads() -> list[Workload]:
    tables = {"table_batch": (1,), "rotated": (128,)}
    return [Workload((8, 16, 1024, 128), 1.1, others=tables, wrt=("x",))]
