"""What the operators on a linear head share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.ops._rows import LARGEST, Tensor, below_peak, over, row_sum

POSITIVE = {"low": 1 / LARGEST, "high": LARGEST}


def logits_of(hidden: Tensor, matrix: Tensor) -> Tensor:
    def logit(r: Any, c: Any) -> Tensor:
        return over(te.sum, hidden.shape[1], lambda a: hidden[r, a] * matrix[c, a])

    return te.compute((hidden.shape[0], matrix.shape[0]), logit, "logits")


def scores_of(
    logits: Tensor, bias: Tensor, temperature: Any, softcap: Any, kept: Callable[..., Tensor]
) -> Tensor:
    """`kept(r, value, otherwise)` gives the value in a row that counts."""

    def score(r: Any, c: Any) -> Tensor:
        value = logits[r, c] if bias is None else logits[r, c] + bias[c]
        value = value if softcap is None else softcap * te.tanh(value / softcap)
        return kept(r, value / temperature, -math.inf)

    return te.compute(logits.shape, score, "scores")


def log_probs_of(scores: Tensor) -> Tensor:
    gap = below_peak(scores)
    total = row_sum(scores, lambda r, c: te.exp(gap[r, c]), "total")
    return te.compute(scores.shape, lambda r, c: gap[r, c] - te.log(total[r]), "log_probs")


def mean_log_prob(scores: Tensor, log_p: Tensor) -> Tensor:
    """Return each row's entropy, negated. A class that is masked adds 0."""

    def surprise(r: Any, c: Any) -> Tensor:
        return te.if_then_else(scores[r, c] == -math.inf, 0, te.exp(log_p[r, c]) * log_p[r, c])

    return row_sum(scores, surprise, "entropy")


def exact_log_probs(scores: Any) -> Any:
    gap = scores - scores.max(-1, keepdims=True, initial=-np.inf)
    return gap - np.log(np.exp(gap).sum(-1, keepdims=True))


def sizes(*features: str) -> list[dict[str, int]]:
    """Return sizes to check: few rows, several strips, several parts, and a long sum."""
    return [
        {"rows": rows, "classes": classes} | {name: depth + n for n, name in enumerate(features)}
        for rows, classes, depth in (
            (0, 3, 2),
            (3, 5, 4),
            (7, 9, 8),
            (70, 101, 17),
            (5, 1700, 6),
            (9, 20, 400),
        )
    ]
