"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.errors import UnsupportedError
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload
from tvmops.ops._rows import LARGEST, Tensor, over

_DEFAULT_SCALE = 2 * LARGEST
_MASK_AXES = ("mask_batch", "mask_heads", "mask_queries", "mask_keys")
_PARAMETERS: dict[str, Any] = {
    "q": "batch heads queries width",
    "k": "batch groups keys width",
    "v": "batch groups keys value_width",
    "mask": {"axes": " ".join(_MASK_AXES), "kind": "mask"},
    "causal": {"unset": 0},
    "window": {"unset": 2**62},
    "softcap": {"low": 1 / LARGEST, "high": LARGEST},
    "scale": {"low": -LARGEST, "high": LARGEST, "unset": _DEFAULT_SCALE},
}


@declare_traced(**_PARAMETERS)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(q @ k.T * scale + mask) @ v, for arrays of (batch, heads, length, width).

    `k` and `v` may have fewer heads. `mask` is bool or added to the scores, and broadcasts. With
    `causal`, query i sees the keys up to i, and with `window`, those less than so far from i.
    `softcap` bounds the scores by tanh, before the mask. A query that sees no key gives 0.
    """
    return _attended(q, k, v, mask, causal, window, softcap, scale, lambda weight, *_: weight)


@declare_traced(**_PARAMETERS, seed="int", p={"low": 0.0, "high": 1.0})
def attention_with_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor,
    mask: Tensor | None = None,
    *,
    p: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """For the PyTorch drop-in. Each weight is dropped with probability `p`."""

    def kept(weight: Tensor, *point: Any) -> Tensor:
        return te.if_then_else(te.uniform(seed(), *point) < p, 0, weight * (1 / (1 - p)))

    return _attended(q, k, v, mask, causal, window, softcap, scale, kept)


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    causal: Any,
    window: Any,
    softcap: Any,
    scale: Any,
    kept: Any,
) -> Tensor:
    """`causal`, `window` and `scale` are numbers here, as their `unset` says."""
    (batch, heads, queries, width), (_, groups, keys, value_width) = q.shape, v.shape
    share = heads // groups
    te.require(share * groups == heads, "the heads of q must be a multiple of those of k and v")
    te.require(window > 0, "window must be at least 1")
    for size, whole in (
        zip(mask.shape, (batch, heads, queries, keys), strict=True) if mask is not None else ()
    ):
        message = "mask must broadcast to (batch, heads, queries, keys)"
        te.require(te.any(size == 1, size == whole), message)
    factor = te.if_then_else(scale > LARGEST, 1 / te.sqrt(te.max(width, 1)), scale)

    def dot(b: Any, g: Any, s: Any, i: Any, j: Any) -> Tensor:
        return over(te.sum, width, lambda a: q[b, g * share + s, i, a] * k[b, g, j, a])

    def score(b: Any, g: Any, s: Any, i: Any, j: Any) -> Tensor:
        value = dots[b, g, s, i, j] * factor
        value = value if softcap is None else softcap * te.tanh(value / softcap)
        seen = te.all(i - j < window, j - i < te.if_then_else(causal > 0, 1, window))
        if mask is not None:
            point = zip((b, g * share + s, i, j), mask.shape, strict=True)
            given = mask(*(te.min(at, size - 1) for at, size in point))
            is_bool = str(mask.dtype) == "bool"
            seen = te.all(seen, given if is_bool else given != -math.inf)
            value = value if is_bool else value + given
        return te.if_then_else(seen, value, -math.inf)

    rows = (batch, groups, share, queries)
    dots = te.compute((*rows, keys), dot, "dots")
    scores = te.compute(dots.shape, score, "scores")
    peak = te.compute(rows, lambda *r: over(te.max, keys, lambda j: scores(*r, j)), "peak")
    weights = te.compute(dots.shape, lambda *p: te.exp(scores(*p) - peak(*p[:-1])), "weights")
    total = te.compute(rows, lambda *r: over(te.sum, keys, lambda j: weights(*r, j)), "total")

    def mix(b: Any, g: Any, s: Any, i: Any, c: Any) -> Tensor:
        return over(
            te.sum,
            keys,
            lambda j: kept(weights[b, g, s, i, j], b, g * share + s, i, j) * v[b, g, j, c],
        )

    def element(b: Any, h: Any, i: Any, c: Any) -> Tensor:
        row = b, h // share, h % share, i
        return te.if_then_else(peak(*row) == -math.inf, 0, mixed(*row, c) / total(*row))

    mixed = te.compute((*rows, value_width), mix, "mixed")
    return te.compute((batch, heads, queries, value_width), element, "attention")


@attention.reference
def _reference(
    q: Any, k: Any, v: Any, mask: Any, *, causal: bool, window: Any, softcap: Any, scale: Any
) -> Any:
    k, v = (np.repeat(x, q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
    behind = np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    seen = (abs(behind) < (window or math.inf)) & ((behind >= 0) | (not causal))
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == bool else (seen, scores + mask)
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=np.finfo(float).min))
    return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1)


@part(attention, "settings")
def _settings() -> list[dict[str, Any]]:
    return [{}, {"causal": True, "scale": 0.3}, {"window": 9}, {"causal": True, "softcap": 2.0}]


@part(attention, "sizes")
def _sizes() -> list[dict[str, int]]:
    names = ("batch", "heads", "groups", "queries", "keys", "width", "value_width", *_MASK_AXES)
    sizes = (
        (1, 1, 1, 2, 0, 3, 2, 1, 1, 1, 1),
        (2, 2, 1, 3, 4, 3, 2, 2, 1, 1, 4),
        (1, 2, 1, 5, 7, 8, 8, 1, 1, 1, 1),  # Whole words, which a GPU copies as they lie.
        (1, 2, 2, 7, 5, 4, 3, 1, 2, 7, 5),
        (1, 4, 2, 70, 101, 17, 5, 1, 1, 70, 101),
        (1, 1, 1, 2, 1100, 8, 20, 1, 1, 2, 1),  # Threads share the keys.
        (1, 1, 1, 270, 9, 2, 2, 1, 1, 1, 9),
    )
    return [dict(zip(names, own, strict=True)) for own in sizes]


@attention.peer("torch")
def _torch(
    torch: Any, q: Any, k: Any, v: Any, mask: Any, *, causal: bool, scale: Any, **others: Any
) -> Any:
    if others["window"] or others["softcap"]:
        raise UnsupportedError("its fused attention has no window and no soft cap")
    fused = torch.nn.functional.scaled_dot_product_attention
    return fused(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1])


@part(attention, "workloads")
def _workloads() -> list[Workload]:
    def work(queries: int, keys: int, groups: int, target: float | None, **fields: Any) -> Workload:
        others = {"groups": (groups,), "keys": (keys,), "value_width": (64,)}
        return Workload((1, 12, queries, 64), target, others=others, **fields)

    causal = {"causal": True}
    return [
        *(work(length, length, 4, 1.3, options=causal) for length in (512, 2048)),
        work(1, 8192, 12, 1.0, gradient=False),
        # PyTorch's gradients in this type are a tenth from the exact ones: too far to compare.
        work(2048, 2048, 12, None, options=causal, dtype="bfloat16", gradient=False),
    ]
