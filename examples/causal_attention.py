"""Causal attention as its formula. It is fused, with its gradients, so no scores are stored.

tvmops check examples/causal_attention.py:causal_attention
tvmops bench examples/causal_attention.py:causal_attention --shape 8x2048x64 --also-forward
"""

import math

import tvmops
from tvmops import te


@tvmops.operator(q="heads n d", k="heads n d", v="heads n d")
def causal_attention(q, k, v):
    heads, n, d = q.shape
    a, key = te.reduce_axis((0, d)), te.reduce_axis((0, n))
    dots = te.compute((heads, n, n), lambda h, i, j: te.sum(q[h, i, a] * k[h, j, a], a))
    scores = te.compute(
        dots.shape, lambda h, i, j: te.if_then_else(j <= i, dots[h, i, j] / te.sqrt(d), -math.inf)
    )
    weights = tvmops.softmax(scores)
    return te.compute(q.shape, lambda h, i, c: te.sum(weights[h, i, key] * v[h, key, c], key))


@causal_attention.peer("numpy")
def in_numpy(np, q, k, v):
    _, n, d = q.shape
    scores = np.where(np.tri(n, dtype=bool), (q / math.sqrt(d)) @ k.mT, -math.inf)
    scores -= scores.max(-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    return weights @ v / weights.sum(-1, keepdims=True)


@causal_attention.peer("torch")
def in_torch(torch, q, k, v):
    """Its fused kernel needs an axis for the batch."""
    fused = torch.nn.functional.scaled_dot_product_attention
    return fused(q[None], k[None], v[None], is_causal=True)[0]
