"""What one rank works out from its classes of a sharded head: a few numbers for each row.

Labels count from the shard's first class, so those of other ranks lie outside it.
"""

import math
from typing import Any

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced
from tvmops.ops._heads import logits_of, mean_log_prob, scores_of
from tvmops.ops._losses import times
from tvmops.ops._rows import Tensor, over, row_sum
from tvmops.ops._softmax import cap_slope, gap_below, softmax_of


def _at_label(table: Tensor, labels: Tensor, r: Any) -> Tensor:
    here = te.all(labels[r] >= 0, labels[r] < table.shape[1])
    return te.if_then_else(here, table[r, labels[r]], 0)


@declare_traced(
    hidden="*rows features",
    matrix="classes features",
    labels="int *rows",
    bias="classes",
    counts="bool *rows",
)
def shard_log_probs(
    hidden: Tensor,
    matrix: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    counts: Tensor,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, ...]:
    """Each row's peak, log of the total below it, entropy, and score of its label.

    The peak is held constant, so the log of the total has the log-sum-exp's gradient. A row that
    is ignored, or whose classes here are all masked, has a peak of -inf and zeros for the rest.
    """

    def kept(r: Any, value: Tensor, otherwise: float) -> Tensor:
        return te.if_then_else(counts[r], value, otherwise)

    scores = scores_of(logits_of(hidden, matrix), bias, temperature, softcap, kept)
    rows, classes = scores.shape
    peak = te.compute((rows,), lambda r: over(te.max, classes, lambda c: scores[r, c]), "peak")
    held = te.stop_gradient(peak)
    gap = gap_below(held, scores, None)
    total = row_sum(scores, lambda r, c: te.exp(gap[r, c]), "total")
    log_p = te.compute(scores.shape, lambda r, c: gap[r, c] - te.log(total[r]), "log_probs")
    mean = mean_log_prob(scores, log_p)

    def seen(r: Any, value: Tensor) -> Tensor:
        return te.if_then_else(peak[r] == -math.inf, 0, value)

    results = (
        held,
        te.compute((rows,), lambda r: seen(r, te.log(total[r]))),
        te.compute((rows,), lambda r: seen(r, -mean[r])),
        te.compute((rows,), lambda r: kept(r, _at_label(scores, labels, r), 0)),
    )
    return tuple(map(te.unrounded, results))


@declare_traced(logits="rows classes", labels="int rows", hit="rows", spread="classes")
def shard_statistics(
    logits: Tensor, labels: Tensor, hit: Tensor, spread: Tensor, *, softcap: float | None = None
) -> tuple[Tensor, ...]:
    """Each row's largest logit, the log of the total below it, and the target's sum of the gaps.

    The target is `spread` over the classes, plus `hit` on the label. A row whose classes here are
    all masked has a peak of -inf and zeros for the rest.
    """
    z = softmax_of(logits, softcap)
    pull = row_sum(logits, lambda r, c: times(spread[c], z.gap[r, c]), "pull")

    def seen(r: Any, value: Tensor) -> Tensor:
        return te.if_then_else(z.peak[r] == -math.inf, 0, value)

    def whole_pull(r: Any) -> Tensor:
        return seen(r, pull[r] + times(hit[r], _at_label(z.gap, labels, r)))

    log_total = te.compute(labels.shape, lambda r: seen(r, z.log_total[r]))
    return z.peak, log_total, te.compute(labels.shape, whole_pull)


@declare_traced(
    logits="rows classes",
    labels="int rows",
    hit="rows",
    spread="classes",
    counts="bool rows",
    peak="rows",
    push="rows",
    factor="rows",
)
def shard_gradient(
    logits: Tensor,
    labels: Tensor,
    hit: Tensor,
    spread: Tensor,
    counts: Tensor,
    peak: Tensor,
    push: Tensor,
    factor: Tensor,
    *,
    softcap: float | None = None,
) -> Tensor:
    """The loss's gradient for these logits. `peak` is the largest logit of all the ranks.

    `factor` is the gradient of the row's loss, and `push` that of its log-sum-exp over its total.
    """
    gap = gap_below(peak, logits, softcap)

    def d_logits(r: Any, c: Any) -> Tensor:
        target = te.if_then_else(c == labels[r], spread[c] + hit[r], spread[c])
        d_z = te.exp(gap[r, c]) * push[r] - target * factor[r]
        if softcap is not None:
            d_z *= cap_slope(logits[r, c], softcap)
        return te.if_then_else(counts[r], d_z, 0)

    return te.compute(logits.shape, d_logits, "d_logits")
