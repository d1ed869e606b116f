"""The softmax of a loss, with or without a soft cap, in forms that keep their digits."""

import math
from dataclasses import dataclass

from tvmops.codegen.toolchain import te, tirx
from tvmops.ir.operations import MAX_SHIFTED
from tvmops.ops._rows import Tensor, row_sum


@dataclass(frozen=True)
class Softmax:
    """Its parts for z, which is the logits after the cap."""

    peak: Tensor  # The row's largest logit, before the cap.
    gap: Tensor  # z less its row's maximum.
    total: Tensor  # The sum of exp(gap).
    log_total: Tensor
    lse: Tensor


def softmax_of(x: Tensor, softcap: Tensor) -> Softmax:
    k = te.reduce_axis((0, x.shape[1]), "c")
    peak = te.compute(x.shape[:1], lambda r: te.max(x[r, k], k), "peak")
    gap = gap_below(peak, x, softcap)
    whole = row_sum(x, lambda r, c: te.exp(gap[r, c]), "whole")
    rest = row_sum(x, lambda r, c: te.if_then_else(gap[r, c] == 0, 0, te.exp(gap[r, c])), "rest")

    def log_whole(r: Tensor) -> Tensor:
        # Where one class dominates, leaving out its exp(0) keeps the digits of a loss near 0.
        return tirx.log1p(te.if_then_else(whole[r] < 1.5, rest[r], whole[r] - 1))

    log_total = te.compute(peak.shape, log_whole, "log_total")

    def lse(r: Tensor) -> Tensor:
        return log_total[r] + (peak[r] if softcap is None else softcap * te.tanh(peak[r] / softcap))

    return Softmax(peak, gap, whole, log_total, te.compute(peak.shape, lse, "lse"))


def gap_below(peak: Tensor, x: Tensor, softcap: Tensor) -> Tensor:
    def below_peak(r: Tensor, c: Tensor) -> Tensor:
        if softcap is None:
            return x[r, c] - peak[r]
        # cap * (tanh(x / cap) - tanh(peak / cap)), as a product: the difference would round badly.
        s = 2 / softcap
        scale = 2 * softcap * te.sigmoid(peak[r] * s) / (te.exp(x[r, c] * s) + 1)
        capped = scale * (te.exp((x[r, c] - peak[r]) * s) - 1)
        return te.if_then_else(x[r, c] == -math.inf, x[r, c] - peak[r], capped)

    return te.compute(x.shape, below_peak, "gap", tag=MAX_SHIFTED)


def cap_slope(x: Tensor, softcap: Tensor) -> Tensor:
    """Return 1 - tanh(x / softcap)**2, in a form that keeps its digits when it is small."""
    u = te.exp(te.abs(x) * (-2 / softcap))
    return 4 * u / ((1 + u) * (1 + u))
