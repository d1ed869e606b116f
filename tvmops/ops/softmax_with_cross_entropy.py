"""Softmax cross-entropy: its declaration and gradient, then its reference, samples and peers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.errors import UnsupportedError
from tvmops.frontend.declaration import declare, part
from tvmops.frontend.workload import Workload
from tvmops.ops._losses import LOSS, batch, is_hard, times, total
from tvmops.ops._rows import LARGEST, Tensor, row_sum
from tvmops.ops._softmax import cap_slope, softmax_of

# Options stay far enough inside float32's range that their products and reciprocals do too.


@declare(
    logits="*rows classes",
    weight={"axes": "classes", "neutral": "ones"},
    prior={"axes": "classes", "neutral": "uniform"},
    label_smoothing={"low": 0.0, "high": 1.0},
    z_loss={"low": 0.0, "high": LARGEST},
    softcap={"low": 1 / LARGEST, "high": LARGEST},
    **LOSS,
)
def softmax_with_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    weight: Tensor | None = None,
    prior: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int = -1,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Cross-entropy between the softmax of logits and hard or soft labels.

    For each row along `axis`, with `q` the one-hot label (integers) or the soft label (floats):

        z    = softcap * tanh(logits / softcap), or the logits themselves
        lse  = log(sum(exp(z)))
        t    = (1 - label_smoothing) * q + label_smoothing * prior
        loss = sum(weight * t * (lse - z)) + z_loss * lse**2

    `weight` (default 1) and `prior` (default uniform) hold a value for each class. A logit of -inf
    masks its class. A row whose label is `ignore_index` has loss and gradient 0. `reduction` is
    "none", "sum" or "mean"; a mean divides by the total `weight[label]` of the rows that count, or
    by the number of rows for soft labels. `logits` and soft `labels` have gradients.
    """
    rows = batch(logits, labels, weight, ignore_index, reduction)
    z = softmax_of(logits, softcap)
    t = _target(logits, labels, weight, prior, label_smoothing)
    pull = row_sum(logits, lambda r, c: times(t.spread[r, c], z.gap[r, c]), "pull")

    def loss(r: Tensor) -> Tensor:
        entropy = t.mass[r] * z.log_total[r] - pull[r]
        if is_hard(labels):
            entropy -= times(t.hit[r], z.gap[r, labels[r]])
        penalty = z_loss * z.lse[r] * z.lse[r]
        return rows.only_counted(r, entropy / rows.divisor + penalty * rows.per_row)

    return te.compute(logits.shape[:1], loss, "loss")


@softmax_with_cross_entropy.gradient
def _gradient(upstream: Tensor, logits: Tensor, labels: Tensor, **p: Any) -> dict[str, Tensor]:
    weight, smoothing, softcap = p["weight"], p["label_smoothing"], p["softcap"]
    rows = batch(logits, labels, weight, p["ignore_index"], p["reduction"])
    z = softmax_of(logits, softcap)
    t = _target(logits, labels, weight, p["prior"], smoothing)

    def d_logits(r: Tensor, c: Tensor) -> Tensor:
        d_lse = t.mass[r] / rows.divisor + 2 * p["z_loss"] * z.lse[r] * rows.per_row
        spread, divisor = t.spread[r, c], rows.divisor
        if weight is not None:  # The reciprocal of a tiny total weight would overflow.
            lift = te.if_then_else(te.abs(divisor) < 1 / LARGEST, LARGEST, 1.0)
            spread, divisor = spread * lift, divisor * lift
        pull = spread * (upstream[r] / divisor)
        if is_hard(labels):
            hit = t.hit[r] / rows.divisor * upstream[r]
            pull = te.if_then_else(c == labels[r], pull + hit, pull)
        d_z = te.exp(z.gap[r, c]) * (upstream[r] * d_lse / z.total[r]) - pull
        if softcap is not None:
            d_z *= cap_slope(logits[r, c], softcap)
        return rows.only_counted(r, d_z)

    def d_labels(r: Tensor, c: Tensor) -> Tensor:
        scale = upstream[r] / rows.divisor * (1 - smoothing) * (1 if weight is None else weight[c])
        return rows.only_counted(r, times(scale, z.log_total[r] - z.gap[r, c]))

    return {
        "logits": te.compute(logits.shape, d_logits, "d_logits"),
        "labels": te.compute(logits.shape, d_labels, "d_labels"),
    }


@dataclass(frozen=True)
class _Target:
    """weight * t, as `spread` over the classes plus, for a hard label, `hit` on its class."""

    spread: Tensor
    hit: Tensor
    mass: Tensor


def _target(x: Tensor, labels: Tensor, weight: Tensor, prior: Tensor, smoothing: Tensor) -> _Target:
    def weighted(c: Tensor, value: Tensor) -> Tensor:
        return value if weight is None else times(value, weight[c])

    def smoothed(c: Tensor) -> Tensor:
        return smoothing / x.shape[1].astype(x.dtype) if prior is None else smoothing * prior[c]

    if not is_hard(labels):
        spread = te.compute(
            x.shape,
            lambda r, c: weighted(c, (1 - smoothing) * labels[r, c] + smoothed(c)),
            "spread",
        )
        return _Target(spread, None, row_sum(x, lambda r, c: spread[r, c], "mass"))
    spread = te.compute(x.shape, lambda r, c: weighted(c, smoothed(c)), "spread")
    hit = te.compute(labels.shape, lambda r: weighted(labels[r], 1 - smoothing), "hit")
    spread_mass = total(x.shape[1], lambda c: weighted(c, smoothed(c)), "spread_mass")
    return _Target(spread, hit, te.compute(labels.shape, lambda r: hit[r] + spread_mass, "mass"))


@softmax_with_cross_entropy.reference
def _reference(logits: Any, labels: Any, **options: Any) -> Any:
    return _exact(1.0, logits, labels, **options)[0]


@part(softmax_with_cross_entropy, "gradient_terms")
def _gradient_terms(upstream: Any, logits: Any, labels: Any, **options: Any) -> Any:
    return _exact(upstream, logits, labels, **options)[1]


@np.errstate(all="ignore")
def _exact(upstream: Any, logits: Any, labels: Any, **p: Any) -> tuple[Any, dict[str, list[Any]]]:
    """Return the loss, and the terms that each gradient is the sum of, in extended precision."""
    axis, cap, smoothing = p["axis"], p["softcap"], p["label_smoothing"]
    x = np.moveaxis(logits, axis, -1).astype(np.longdouble)
    classes = x.shape[-1]
    weight = np.ones(classes) if p["weight"] is None else p["weight"]
    prior = np.ones(classes) / classes if p["prior"] is None else p["prior"]
    if labels.dtype.kind == "f":
        q, counts = np.moveaxis(labels, axis, -1), np.full((*x.shape[:-1], 1), classes > 0)
        divisor = counts.size
    else:
        labels = labels.reshape(*x.shape[:-1], 1)
        counts = labels != p["ignore_index"]
        q = counts & (labels == np.arange(classes))
        divisor = np.where(q, weight, 0).sum()
    per_weight = per_row = 1.0
    if p["reduction"] == "mean":
        counts = counts & (divisor != 0)
        per_weight, per_row = 1 / (divisor or 1), 1 / (counts.sum() or 1)

    z = x if cap is None else np.where(np.isinf(x), x, cap * np.tanh(x / cap))
    peak = z.max(-1, keepdims=True, initial=-np.inf)
    log_total = np.log(np.exp(z - peak).sum(-1, keepdims=True))
    surprise, lse = (peak - z) + log_total, peak + log_total
    t = (1 - smoothing) * q + smoothing * prior
    t = np.where(t == 0, 0, weight * t) * per_weight
    rows = np.where(t == 0, 0, t * surprise).sum(-1, keepdims=True)
    rows = np.where(counts, rows + p["z_loss"] * lse * lse * per_row, 0)[..., 0]

    g = np.asarray(upstream, np.longdouble)[..., None]
    slope, softmax = 1 if cap is None else np.cosh(x / cap) ** -2, np.exp(-surprise)
    parts = (t.sum(-1, keepdims=True) * softmax, 2 * p["z_loss"] * lse * per_row * softmax, -t)
    scale = g * (1 - smoothing) * weight * per_weight
    terms = {
        "logits": [g * term * slope for term in parts],
        "labels": [np.where(scale == 0, 0, scale * term) for term in (peak - z, log_total)],
    }
    return (rows if p["reduction"] == "none" else rows.sum()), {
        name: [np.moveaxis(np.where(counts, term + 0 * t, 0), -1, axis) for term in group]
        for name, group in terms.items()
    }


@softmax_with_cross_entropy.samples
def _samples(rng: np.random.Generator, sizes: dict[str, int], dtype: np.dtype) -> dict[str, Any]:
    rows, classes = sizes["rows"], sizes["classes"]
    prior = rng.uniform(0.5, 1.5, classes)
    return {
        "logits": (3 * rng.standard_normal((rows, classes), np.float32)).astype(dtype),
        "labels": rng.integers(classes, size=rows) if classes else np.full(rows, -100),
        "weight": rng.uniform(0.5, 2.0, classes).astype(dtype),
        "prior": (prior / prior.sum()).astype(dtype),
    }


@part(softmax_with_cross_entropy, "settings")
def _settings() -> list[dict[str, Any]]:
    """Options that `tvmops check` tries."""
    return [
        {},
        {"label_smoothing": 0.1, "z_loss": 1e-3, "reduction": "sum"},
        {"label_smoothing": 0.2, "z_loss": 1e-3, "softcap": 5.0},
        {"reduction": "none", "softcap": 30.0},
    ]


@part(softmax_with_cross_entropy, "workloads")
def _workloads() -> list[Workload]:
    gpt2 = (512, 50257)
    return [
        Workload((1024, 32000), 2.0),
        Workload(gpt2, 2.0),
        Workload(gpt2, 2.0, spread=30),  # Many of its probabilities are subnormal, or 0.
        Workload((256, 128256), 2.0),
        Workload(gpt2, 2.0, "bfloat16"),
        Workload(gpt2, 2.0, extra={"labels": "float32"}),
        Workload(gpt2, 2.0, extra={"weight": None}, options={"label_smoothing": 0.1}),
        Workload(gpt2, 1.5, gradient=False),
        Workload((8192, 1000), 1.5),
        Workload((4, 262144), 1.5),
        Workload((65536, 10), 1.2),
        Workload((8, 19, 256, 256), 1.2, options={"axis": 1}),
        Workload((128, 10), peer_targets={"torch": 1.0}),
        *(
            Workload(
                (8192, classes),
                dtype=dtype,
                device="cuda",
                peer_targets={"torch": 3.0, "torch.compile": 1.0},
                copy_targets=(0.75, 0.6),
            )
            for dtype in ("bfloat16", "float32")
            for classes in (32000, 50257, 128256)
        ),
    ]


@softmax_with_cross_entropy.peer("torch")
def _torch(torch: Any, logits: Any, labels: Any, weight: Any = None, **p: Any) -> Any:
    if p["prior"] is not None:
        raise UnsupportedError("its cross_entropy takes no prior")
    soft, axis, cap = labels.is_floating_point(), p["axis"] % logits.ndim, p["softcap"]
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    if axis != 1:  # Views that put the classes second, where PyTorch has them.
        logits = logits.reshape(-1, logits.shape[axis], *logits.shape[axis + 1 :])
        labels = labels.reshape(logits.shape if soft else (-1, *logits.shape[2:]))
    z = logits if cap is None else cap * torch.tanh(logits / cap)
    loss = torch.nn.functional.cross_entropy(
        z,
        labels,
        None if weight is None else weight.to(z.dtype),
        ignore_index=-100 if soft else p["ignore_index"],
        reduction=p["reduction"],
        label_smoothing=p["label_smoothing"],
    )
    if p["z_loss"]:
        penalty = p["z_loss"] * z.logsumexp(1) ** 2
        counts = torch.ones_like(penalty, dtype=bool) if soft else labels != p["ignore_index"]
        penalty = penalty * counts / (counts.sum() if p["reduction"] == "mean" else 1)
        loss = loss + (penalty if p["reduction"] == "none" else penalty.sum())
    return loss.reshape(rows) if p["reduction"] == "none" else loss


@softmax_with_cross_entropy.peer("jax")
def _jax(jax: Any, logits: Any, labels: Any, weight: Any = None, **p: Any) -> Any:
    jnp, axis, cap, smoothing = jax.numpy, p["axis"], p["softcap"], p["label_smoothing"]
    z = logits.astype(jnp.promote_types(logits.dtype, "float32"))
    z = z if cap is None else cap * jnp.tanh(z / cap)
    lse = jax.nn.logsumexp(z, axis, keepdims=True)
    along_classes = [-1 if a == axis % z.ndim else 1 for a in range(z.ndim)]
    w: Any = 1 if weight is None else weight.astype(z.dtype).reshape(along_classes)
    if jnp.issubdtype(labels.dtype, jnp.floating):
        counts = mass = jnp.ones_like(lse)
        loss = (w * labels * (lse - z)).sum(axis, keepdims=True)
    else:
        labels = jnp.expand_dims(labels, axis)
        counts = labels != p["ignore_index"]
        mass = counts if weight is None else counts * w.ravel()[labels]
        loss = mass * (lse - jnp.take_along_axis(z, labels, axis, mode="clip"))
    if smoothing:
        prior = 1 / z.shape[axis] if p["prior"] is None else p["prior"].reshape(along_classes)
        spread = (w * prior * (lse - z)).sum(axis, keepdims=True)
        loss = (1 - smoothing) * loss + smoothing * counts * spread
    mean = p["reduction"] == "mean"
    loss = loss / mass.sum() if mean else loss
    if p["z_loss"]:
        loss += p["z_loss"] * counts * lse**2 / (counts.sum() if mean else 1)
    return loss.squeeze(axis) if p["reduction"] == "none" else loss.sum()


@part(softmax_with_cross_entropy, "liger")
def _liger(liger: Any, logits: Any, labels: Any, weight: Any = None, **p: Any) -> Any:
    _check_plain(logits, labels, p)
    same = {name: p[name] for name in ("ignore_index", "reduction", "label_smoothing", "softcap")}
    return liger.liger_cross_entropy(logits, labels, weight, lse_square_scale=p["z_loss"], **same)


@part(softmax_with_cross_entropy, "quack")
def _quack(quack: Any, logits: Any, labels: Any, **p: Any) -> Any:
    _check_plain(logits, labels, p)
    if p["weight"] is not None or p["label_smoothing"] or p["z_loss"] or p["softcap"]:
        raise UnsupportedError("it is timed without weight, smoothing, z_loss or softcap")
    return quack.cross_entropy(
        logits, labels, ignore_index=p["ignore_index"], reduction=p["reduction"]
    )


def _check_plain(logits: Any, labels: Any, p: dict[str, Any]) -> None:
    by_row = logits.ndim == 2 and p["axis"] % 2 == 1
    if not by_row or labels.is_floating_point() or p["prior"] is not None:
        raise UnsupportedError("it takes rows by classes, with hard labels and no prior")
    if logits.element_size() > 4:
        raise UnsupportedError("it computes in float32")
