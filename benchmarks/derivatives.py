"""Times tangents, Hessian-vector products and JAX's calls, beside their peers.

All are in float32. PyTorch runs the plain formulas, and JAX its own functions under `jax.jit`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F

import tvmops
from tvmops.timing import in_turns, mean_seconds, medians

ROUNDS = 5


def plain_attention(q: Any, k: Any, v: Any) -> Any:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
    return scores.softmax(-1) @ v


def tangent(function: Callable[..., Any], inputs: Sequence[Any], directions: Sequence[Any]) -> Any:
    return torch.func.jvp(function, tuple(inputs), tuple(directions))[1:]


def curvature(
    function: Callable[..., Any], inputs: Sequence[Any], directions: Sequence[Any]
) -> Any:
    """Of the sum of the result's squares, or of the result itself if it is one number."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    total = value.square().sum() if value.ndim else value
    return torch.autograd.grad(
        torch.autograd.grad(total, inputs, create_graph=True), inputs, directions
    )


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], target: float) -> None:
    for found, expected in zip(ours(), theirs(), strict=True):
        error, size = (np.linalg.norm(np.asarray(x)) for x in (found - expected, expected))
        assert error <= 1e-4 * size, f"{name}: the results disagree"
    mine, peer = medians(in_turns({"ours": ours, "peer": theirs}, mean_seconds, ROUNDS)).values()
    verdict = "meets" if peer / mine >= target else "MISSES"
    print(
        f"{name:50}{mine * 1e3:7.1f} ms {peer / mine:6.2f}x its peer ({verdict} {target}x)",
        flush=True,
    )


def jitted(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    """Return a step that gives the value and the gradients, for an upstream of that value."""

    @jax.jit
    def step(*own: Any) -> Any:
        value, pullback = jax.vjp(function, *own)
        return value, *pullback(value)

    return lambda: jax.block_until_ready(step(*arrays))


def in_jax() -> None:
    rng, numpy = np.random.default_rng(0), jax.numpy
    logits = numpy.asarray(rng.standard_normal((512, 50257), np.float32))
    labels = numpy.asarray(rng.integers(50257, size=512))

    def own_loss(x: Any) -> Any:
        picked = numpy.take_along_axis(x, labels[:, None], -1)[:, 0]
        return (jax.nn.logsumexp(x, -1) - picked).mean()

    ours = jitted(lambda x: tvmops.softmax_with_cross_entropy(x, labels), logits)
    compare("JAX: cross-entropy, with its gradient", ours, jitted(own_loss, logits), 2)

    def own_layout(*heads: Any) -> Any:  # JAX has the length before the heads, so this pays for it.
        return tvmops.attention(*(x.swapaxes(1, 2) for x in heads), causal=True).swapaxes(1, 2)

    heads = list(numpy.asarray(rng.standard_normal((3, 1, 2048, 8, 64), np.float32)))
    theirs = jitted(partial(jax.nn.dot_product_attention, is_causal=True), *heads)
    compare("JAX: causal attention, with its gradients", jitted(own_layout, *heads), theirs, 1.5)


def in_torch() -> None:
    torch.manual_seed(0)
    heads = torch.randn(2, 3, 1, 8, 2048, 64)
    attention = partial(tvmops.attention, causal=True), plain_attention
    logits, labels = torch.randn(2, 1, 512, 50257), torch.randint(50257, (512,))
    losses = [
        lambda x, f=f: f(x, labels) for f in (tvmops.softmax_with_cross_entropy, F.cross_entropy)
    ]
    for name, how, functions, arrays, target in (
        ("Causal attention, 8x2048x64: tangent", tangent, attention, heads, 2),
        ("Causal attention: Hessian-vector product", curvature, attention, heads, 1.5),
        ("Cross-entropy, 512x50257: Hessian-vector product", curvature, losses, logits, 2),
    ):
        ours, theirs = (partial(how, f, *map(list, arrays)) for f in functions)
        compare(name, ours, theirs, target)


if __name__ == "__main__":
    in_torch()
    in_jax()
