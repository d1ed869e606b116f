"""Chains as users write them, with the speed that each should show. `make bench` times them all.

tvmops bench benchmarks/fusion.py:causal benchmarks/fusion.py:kernel_sum
"""

import math

import numpy as np
from declared import timed

import tvmops
from tvmops import te
from tvmops.frontend.declaration import part
from tvmops.frontend.workload import Workload

HEADS = {"q": "batch heads n d", "k": "batch groups m d", "v": "batch groups m e"}


def over(reducer, size, term):
    k = te.reduce_axis((0, size))
    return reducer(term(k), k)


def attend(q, k, v, score, weights=tvmops.softmax, group=lambda h: h):
    """`score` takes a scaled dot product, its head, and its pair."""
    (batch, heads, n, d), m = q.shape, k.shape[2]

    def dot(b, h, i, j):
        return over(te.sum, d, lambda a: q[b, h, i, a] * k[b, group(h), j, a])

    def mix(b, h, i, c):
        return over(te.sum, m, lambda j: p[b, h, i, j] * v[b, group(h), j, c])

    dots = te.compute((batch, heads, n, m), dot)
    p = weights(te.compute(dots.shape, lambda b, *at: score(dots(b, *at) / te.sqrt(d), *at)))
    return te.compute((batch, heads, n, v.shape[3]), mix)


def heads(n, target=None, m=None, groups=None, **fields):
    others = {"m": (m or n,), "e": (64,)} | ({"groups": (groups,)} if groups else {})
    return Workload((1, 12, n, 64), target, others=others, **fields)


SAME_HEADS = {name: axes.replace("groups", "heads") for name, axes in HEADS.items()}


def masked(seen, score):
    return te.if_then_else(seen, score, -math.inf)


def fused(torch, q, k, v, **options):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)


def behind(torch, q, k):
    return torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])


@tvmops.operator(**SAME_HEADS)
def causal(q, k, v):
    return attend(q, k, v, lambda s, h, i, j: masked(j <= i, s))


causal.peer("torch")(lambda torch, q, k, v: fused(torch, q, k, v, is_causal=True))
timed(causal, *(heads(n, 1.3) for n in (512, 1024, 2048, 4096)))


@tvmops.operator(**HEADS)
def grouped(q, k, v):
    share = q.shape[1] // k.shape[1]
    return attend(q, k, v, lambda s, h, i, j: masked(j <= i, s), group=lambda h: h // share)


grouped.peer("torch")(lambda torch, q, k, v: fused(torch, q, k, v, is_causal=True, enable_gqa=True))
timed(grouped, heads(2048, 1.3, groups=4))


@tvmops.operator(**SAME_HEADS)
def unmasked(q, k, v):
    return attend(q, k, v, lambda s, h, i, j: s)


unmasked.peer("torch")(fused)
timed(unmasked, heads(512, 1.0), heads(4096, 1.0), heads(1, 1.0, 8192, gradient=False))


@tvmops.operator(**SAME_HEADS)
def local(q, k, v, *, window: int = 256, cap: float = 30.0):
    def score(s, h, i, j):
        slope = te.power(2.0, -8.0 * (h + 1) / q.shape[1])
        return masked(te.all(j <= i, i - j < window), cap * te.tanh(s / cap) - slope * (i - j))

    return attend(q, k, v, score)


@local.peer("torch")
def _(torch, q, k, v, *, window, cap):
    gap, count = behind(torch, q, k), q.shape[1]
    slopes = torch.exp2(-8.0 * torch.arange(1, count + 1) / count)[:, None, None]
    s = cap * torch.tanh(q @ k.mT / (math.sqrt(q.shape[3]) * cap)) - slopes * gap
    return s.masked_fill((gap < 0) | (gap >= window), -math.inf).softmax(-1) @ v


timed(local, heads(2048, 4.0))


@tvmops.operator(**SAME_HEADS, documents="int n")
def packed(q, k, v, documents):
    def score(s, h, i, j):
        return masked(te.all(j <= i, documents[i] == documents[j]), s)

    return attend(q, k, v, score)


packed.samples(lambda rng, sizes, dtype: {"documents": np.arange(sizes["n"]) * 8 // sizes["n"]})


def same_document(torch, q, k, documents):
    return (behind(torch, q, k) >= 0) & (documents[:, None] == documents)


@packed.peer("torch")
def _(torch, q, k, v, documents):
    s = q @ k.mT / math.sqrt(q.shape[3])
    return s.masked_fill(~same_document(torch, q, k, documents), -math.inf).softmax(-1) @ v


@part(packed, "fused")
def _(torch, q, k, v, documents):
    return fused(torch, q, k, v, attn_mask=same_document(torch, q, k, documents))


timed(packed, heads(4096, 3.0))


@tvmops.operator(**SAME_HEADS)
def sigmoid(q, k, v):
    def weights(s):
        return te.compute(s.shape, lambda *at: te.sigmoid(s(*at) - te.log(1.0 * k.shape[2])))

    return attend(q, k, v, lambda s, h, i, j: s, weights)


@sigmoid.peer("torch")
def _(torch, q, k, v):
    return torch.sigmoid(q @ k.mT / math.sqrt(q.shape[3]) - math.log(k.shape[2])) @ v


timed(sigmoid, heads(1024, 1.2))


@tvmops.operator(hidden="*rows features", matrix="classes features", labels="int *rows")
def focal_head(hidden, matrix, labels):
    (rows, features), classes = hidden.shape, matrix.shape[0]

    def logit(r, c):
        return over(te.sum, features, lambda a: hidden[r, a] * matrix[c, a])

    def loss(r):
        own = log_p[r, labels[r]]
        return -own * te.power(1 - te.exp(own), 2)

    log_p = tvmops.log_softmax(te.compute((rows, classes), logit))
    return te.compute((rows,), loss)


@focal_head.samples
def _(rng, sizes, dtype):
    shape = sizes["classes"], sizes["features"]
    matrix = rng.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
    return {"matrix": matrix, "labels": rng.integers(max(shape[0], 1), size=sizes["rows"])}


@focal_head.peer("torch")
def _(torch, hidden, matrix, labels):
    loss = torch.nn.functional.cross_entropy(hidden @ matrix.T, labels, reduction="none")
    return loss * (1 - torch.exp(-loss)) ** 2


timed(focal_head, Workload((2048, 768), others={"classes": (50257,)}, peer_targets={"torch": 0.9}))


@tvmops.operator(x="n d", y="m d", weights="m")
def kernel_sum(x, y, weights):
    (n, d), m = x.shape, y.shape[0]
    far = te.compute((n, m), lambda i, j: over(te.sum, d, lambda a: te.power(x[i, a] - y[j, a], 2)))
    return te.compute((n,), lambda i: over(te.sum, m, lambda j: te.exp(-far[i, j]) * weights[j]))


@kernel_sum.peer("torch")
def _(torch, x, y, weights):
    return torch.exp(-(x[:, None] - y).square().sum(-1)) @ weights


timed(kernel_sum, Workload((10000, 3), 3.0, others={"m": (10000,)}))
