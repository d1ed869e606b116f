"""The log-probability of each row's label under a linear head, and the row's entropy."""

from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload
from tvmops.ops._heads import (
    POSITIVE,
    exact_log_probs,
    log_probs_of,
    logits_of,
    mean_log_prob,
    scores_of,
    sizes,
)
from tvmops.ops._rows import Tensor


@declare_traced(
    hidden="*rows features",
    matrix="classes features",
    labels="int *rows",
    bias="classes",
    temperature=POSITIVE,
    softcap=POSITIVE,
)
def linear_log_probs(
    hidden: Tensor,
    matrix: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability and each row's entropy, from `hidden @ matrix.T + bias`.

    The logits are never stored. `softcap` bounds them by tanh, and then `temperature` divides them.
    A row whose label is `ignore_index` gives 0 for both. Results are float32 for 16-bit inputs.
    """

    def kept(r: Any, value: Tensor, otherwise: float = 0) -> Tensor:
        return te.if_then_else(labels[r] != ignore_index, value, otherwise)

    scores = scores_of(logits_of(hidden, matrix), bias, temperature, softcap, kept)
    log_p = log_probs_of(scores)
    mean = mean_log_prob(scores, log_p)
    return (
        te.unrounded(te.compute(labels.shape, lambda r: kept(r, log_p[r, labels[r]]))),
        te.unrounded(te.compute(labels.shape, lambda r: kept(r, -mean[r]))),
    )


@linear_log_probs.reference
def _reference(
    hidden: Any,
    matrix: Any,
    labels: Any,
    *,
    bias: Any,
    temperature: float,
    softcap: Any,
    ignore_index: int,
) -> Any:
    logits, kept = hidden @ matrix.T + (0 if bias is None else bias), labels != ignore_index
    log_p = exact_log_probs(
        (logits if softcap is None else softcap * np.tanh(logits / softcap)) / temperature
    )
    picked = log_p[np.arange(len(labels)), labels * kept]
    return np.where(kept, picked, 0), np.where(kept, -(np.exp(log_p) * log_p).sum(-1), 0)


@linear_log_probs.samples
def _samples(rng: np.random.Generator, sizes: dict[str, int], dtype: np.dtype) -> dict[str, Any]:
    shape = sizes["classes"], sizes["features"]
    return {"matrix": rng.standard_normal(shape, np.float32) * np.float32(max(shape[1], 1) ** -0.5)}


part(linear_log_probs, "sizes")(lambda: sizes("features"))
part(linear_log_probs, "settings")(
    lambda: [{}, {"temperature": 0.7, "ignore_index": 1}, {"softcap": 2.0}]
)


@linear_log_probs.peer("torch")
def _torch(
    torch: Any,
    hidden: Any,
    matrix: Any,
    labels: Any,
    *,
    bias: Any,
    temperature: float,
    softcap: Any,
    ignore_index: int,
) -> Any:
    logits, kept = torch.nn.functional.linear(hidden, matrix, bias).float(), labels != ignore_index
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    log_p = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    picked = log_p.gather(-1, (labels * kept)[..., None])[..., 0]
    return picked * kept, -(log_p.exp() * log_p).sum(-1) * kept


@part(linear_log_probs, "workloads")
def _workloads() -> list[Workload]:
    return [Workload((2048, 768), others={"classes": (50257,)}, peer_targets={"torch": 0.9})]
