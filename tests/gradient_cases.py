"""Right gradients in NumPy, and inputs at which finite differences are hard."""

import numpy as np

import tvmops


def log_softmax(x):
    gap = x - x.max(-1, keepdims=True)
    return gap - np.log(np.exp(gap).sum(-1, keepdims=True))


def d_log_softmax(g, x):
    return g - softmax(x) * g.sum(-1, keepdims=True)


def softmax(x):
    return np.exp(log_softmax(x))


def d_softmax(g, x):
    return softmax(x) * (g - (g * softmax(x)).sum(-1, keepdims=True))


def entropy(x, labels):
    """The form that cancels: its rounding is that of the logits, not of the loss."""
    peak = x.max(-1)
    lse = peak + np.log(np.exp(x - peak[:, None]).sum(-1))
    return (lse - x[np.arange(len(x)), labels]).mean()


def d_entropy(g, x, labels):
    return g * (softmax(x) - np.eye(x.shape[1])[labels]) / len(x)


def prelu(x, alpha):
    return np.where(x > 0, x, alpha * x)


def d_prelu(g, x, alpha):
    return np.where(x > 0, g, alpha * g), (g * np.minimum(x, 0)).sum(0)


def clip(x, *, low, high):
    return np.clip(x, low, high)


def d_clip(g, x, *, low, high):
    return g * ((low <= x) & (x <= high))


def from_probs(probs, labels):
    if probs.min() < 0 or probs.max() > 1.01:
        raise tvmops.InvalidArgumentError("from_probs: probs must be from 0 to 1.")
    return -np.log(np.maximum(probs[np.arange(len(probs)), labels], 1e-20)).mean()


def d_from_probs(g, probs, labels):
    return -g * np.eye(probs.shape[1])[labels] / np.maximum(probs, 1e-20) / len(probs)


PAIRS = {
    "softmax": (softmax, d_softmax),
    "log_softmax": (log_softmax, d_log_softmax),
    "softmax_with_cross_entropy": (entropy, d_entropy),
    "prelu": (prelu, d_prelu),
    "clip": (clip, d_clip),
    "cross_entropy_from_probs": (from_probs, d_from_probs),
}


def _logits(rng, *, spread=3.0, offset=0.0, mask=None, labels=False):
    x = offset + spread * rng.standard_normal((rng.integers(1, 5), rng.integers(4, 9)))
    if mask is not None:
        x[:, -1] = mask
    return (x, rng.integers(3, size=len(x))) if labels else (x,)


def _around(rng, *kinks):
    """The first row is at the kinks, the second is within a step of them, and the rest is free."""
    x = rng.standard_normal((4, 5))
    x[:2] = rng.choice(kinks, (2, 5))
    x[1] += rng.choice([-1, 1], 5) * 10 ** rng.uniform(-14, -4, 5)
    return x


def _probs(rng, p):
    x, labels = _logits(rng, spread=1.0, labels=True)
    probs = softmax(x)
    probs[0, labels[0]] = p
    return probs, labels


LOSS = "softmax_with_cross_entropy"
CASES = {
    "softmax": ("softmax", _logits),
    "peaked softmax": ("softmax", lambda r: _logits(r, spread=30.0)),
    "masked softmax": ("softmax", lambda r: _logits(r, mask=-np.inf)),
    "softmax near 1e4": ("softmax", lambda r: _logits(r, offset=1e4)),
    "log_softmax": ("log_softmax", _logits),
    "masked log_softmax": ("log_softmax", lambda r: _logits(r, mask=-np.inf)),
    "log_softmax masked with -1e9": ("log_softmax", lambda r: _logits(r, mask=-1e9)),
    "log_softmax masked with -1e30": ("log_softmax", lambda r: _logits(r, mask=-1e30)),
    "log_softmax near 1e4": ("log_softmax", lambda r: _logits(r, offset=1e4)),
    "loss": (LOSS, lambda r: _logits(r, labels=True)),
    "peaked loss": (LOSS, lambda r: _logits(r, spread=30.0, labels=True)),
    "masked loss": (LOSS, lambda r: _logits(r, mask=-np.inf, labels=True)),
    "loss near 1e4": (LOSS, lambda r: _logits(r, offset=1e4, labels=True)),
    "loss spread over 1e4": (LOSS, lambda r: _logits(r, spread=1e4, labels=True)),
    "prelu at 0": ("prelu", lambda r: (_around(r, 0.0), r.uniform(-0.5, 0.5, 5))),
    "clip at its bounds": ("clip", lambda r: (_around(r, -0.5, 1.0),)),
    "p = 0": ("cross_entropy_from_probs", lambda r: _probs(r, 0.0)),
    "p = 1e-3": ("cross_entropy_from_probs", lambda r: _probs(r, 1e-3)),
    "p = 1e-7": ("cross_entropy_from_probs", lambda r: _probs(r, 1e-7)),
    "p = 1e-12": ("cross_entropy_from_probs", lambda r: _probs(r, 1e-12)),
}


def hard_case(name, seed):
    """Return an operator's name, its arguments and its options. Odd seeds give float32."""
    operator, make = CASES[name]
    args = make(np.random.default_rng(seed))
    if seed % 2:
        args = tuple(a.astype(np.float32) if a.dtype.kind == "f" else a for a in args)
    return operator, args, {"low": -0.5, "high": 1.0} if operator == "clip" else {}
