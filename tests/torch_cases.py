"""A call of each operator on tensors, beside the same mathematics in PyTorch."""

import functools

import torch
import torch.nn.functional as F
from operators import EXAMPLES

import tvmops
from tvmops.codegen.toolchain import te
from tvmops.frontend.sources import find

rms_norm = find(EXAMPLES["rms_norm"])


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def labels_for(rows, classes=37):
    return torch.where(torch.arange(rows) % 4 == 3, -100, torch.arange(rows) * 7 % classes)


def gradients(function, *inputs):
    """Return the value, and every floating-point input's gradient under a seeded upstream."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    value = function(*inputs)
    upstream = (randn(*value.shape, seed=9) + 2).to(value.dtype)
    return value.detach(), torch.autograd.grad(
        value, [x for x in inputs if x.requires_grad], upstream
    )


def _one(rows):
    return (randn(rows, 37),)


def _two(rows):
    return randn(rows, 37), randn(37, seed=1)


def _log_probs_and_entropy(hidden, matrix, labels):
    log_p = (hidden @ matrix.T).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1) * (labels >= 0)
    return entropy - F.nll_loss(log_p, labels, reduction="none")


# For each name: ours, PyTorch's, and the inputs for a number of rows.
CALLS = {
    "softmax_with_cross_entropy": (
        tvmops.softmax_with_cross_entropy,
        F.cross_entropy,
        lambda rows: (randn(rows, 37), labels_for(rows)),
    ),
    "cross_entropy_from_probs": (
        tvmops.cross_entropy_from_probs,
        lambda probs, labels: F.nll_loss(probs.log(), labels),
        lambda rows: (randn(rows, 37).softmax(-1), labels_for(rows)),
    ),
    "linear_cross_entropy": (
        lambda hidden, matrix, bias, labels: tvmops.linear_cross_entropy(
            hidden, matrix, labels, bias=bias
        ),
        lambda hidden, matrix, bias, labels: F.cross_entropy(
            F.linear(hidden, matrix, bias), labels
        ),
        lambda rows: (randn(rows, 5), randn(37, 5, seed=1), randn(37, seed=2), labels_for(rows)),
    ),
    "attention": (
        functools.partial(tvmops.attention, causal=True),
        functools.partial(F.scaled_dot_product_attention, is_causal=True),
        lambda rows: tuple(randn(2, 3, n, 5, seed=s) for s, n in enumerate((rows, 9, 9))),
    ),
    "linear_log_probs": (
        lambda *arrays: torch.add(*tvmops.linear_log_probs(*arrays)),
        _log_probs_and_entropy,
        lambda rows: (randn(rows, 5), randn(37, 5, seed=1), labels_for(rows)),
    ),
    "linear_distillation": (
        tvmops.linear_distillation,
        lambda x, w, y, t: F.kl_div(
            (x @ w.T).log_softmax(-1), (y @ t.T).log_softmax(-1), reduction="none", log_target=True
        ).sum(-1),
        lambda rows: (randn(rows, 5), randn(37, 5, seed=1), randn(rows, 4), randn(37, 4, seed=2)),
    ),
    "softmax": (tvmops.softmax, lambda x: x.softmax(-1), _one),
    "log_softmax": (tvmops.log_softmax, lambda x: x.log_softmax(-1), _one),
    "label_smooth": (tvmops.label_smooth, lambda label, prior: 0.9 * label + 0.1 * prior, _two),
    "clip": (functools.partial(tvmops.clip, low=-1, high=0.5), lambda x: x.clip(-1, 0.5), _one),
    "scale": (functools.partial(tvmops.scale, factor=3.0, bias=1.0), lambda x: 3 * x + 1, _one),
    "prelu": (tvmops.prelu, F.prelu, _two),
    "transform": (
        lambda x, y: tvmops.transform(lambda a, b: a * te.sigmoid(b), x, y),
        lambda x, y: x * y.sigmoid(),
        _two,
    ),
    "rms_norm": (tvmops.rms_norm, lambda x, gain: F.rms_norm(x, (37,), gain, 1e-6), _two),
    "declared": (rms_norm, lambda x, gain: F.rms_norm(x, (37,), gain, 1e-6), _two),
    "gated_activation": (
        tvmops.gated_activation,
        lambda gate, value: F.silu(gate) * value,
        lambda rows: (randn(rows, 37), randn(rows, 37, seed=1)),
    ),
    "rope": (
        tvmops.rope,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin,
        lambda rows: (randn(2, 3, rows, 8), randn(1, rows, 8, seed=1), randn(1, rows, 8, seed=2)),
    ),
}
