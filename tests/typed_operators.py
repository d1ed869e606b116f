"""Operators with several results, masks, narrow integers, static options and requirements."""

from __future__ import annotations

import numpy as np

import tvmops
from tvmops import te


@tvmops.operator(x="*rows cols", skip="*rows cols", keep="bool *rows")
def add_and_sum(x, skip, keep):
    k = te.reduce_axis((0, x.shape[1]))
    total = te.compute(x.shape, lambda r, c: te.if_then_else(keep[r], x[r, c] + skip[r, c], 0.0))
    squares = te.compute(x.shape[:1], lambda r: te.sum(total[r, k] * total[r, k], axis=k))
    codes = te.compute(x.shape, lambda r, c: 100 * x[r, c])
    return total, te.unrounded(squares), te.stored_as(codes, "int8")


@add_and_sum.reference
def exact(x, skip, keep):
    total = np.where(keep[..., None], x + skip, 0)
    return total, (total * total).sum(-1), np.clip(100 * x, -128, 127).astype(np.int8)


@add_and_sum.peer("torch")
def in_torch(torch, x, skip, keep):
    total = torch.where(keep[..., None], x + skip, 0)
    return total, (total * total).sum(-1), (100 * x).clamp(-128, 127).to(torch.int8)


@add_and_sum.peer("jax")
def in_jax(jax, x, skip, keep):
    total = jax.numpy.where(keep[..., None], x + skip, 0)
    return total, (total * total).sum(-1), (100 * x).clip(-128, 127).astype("int8")


@tvmops.operator(p="*n", g="*n", m="*n")
def momentum(p, g, m, *, rate=0.5):
    moved = te.compute(m.shape, lambda i: 0.5 * m[i] + g[i])
    return te.compute(p.shape, lambda i: p[i] - rate * moved[i]), moved


@momentum.peer("torch")
def in_place(torch, p, g, m, *, rate):
    p.sub_(m.mul_(0.5).add_(g), alpha=rate)


@momentum.peer("jax")
def anew(jax, p, g, m, *, rate):
    return p - rate * (0.5 * m + g), 0.5 * m + g


@tvmops.operator(x="*rows cols", picks="int *rows")
def picked(x, picks):
    return te.compute(picks.shape, lambda r: x[r, picks[r]])


@tvmops.operator(x="rows cols")
def pooled(x, *, width=7, taps: tvmops.Static[tuple[float, ...]] = (1.0, 2.0)):
    te.require(x.shape[1] % width == 0, "width must divide the columns")
    te.require(x.shape[0] % 4 == 0, "the rows must come in fours")
    te.require(width >= len(taps), "there are too many taps")
    shape = (x.shape[0], x.shape[1] // width)
    return te.compute(shape, lambda r, c: sum(t * x[r, c * width + i] for i, t in enumerate(taps)))


@tvmops.operator(x="n")
def spelled(x, *, k: tvmops.Static[int] | None = None, any: tvmops.Static[tuple] = ()):
    """Gives a number that tells how its options were written."""
    return te.compute(x.shape, lambda i: x[i] + spelling(k, any))


def spelling(*values):
    return float(sum(place * ord(letter) for place, letter in enumerate(repr(values))))
