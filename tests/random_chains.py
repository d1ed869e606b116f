"""Seeded chains of a table, changes to it, a mask, weights and an end: in TE, and in PyTorch."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from declaring import normal, over

import tvmops
from tvmops import te

SHAPES = {
    "q": "heads n d",
    "k": "groups m d",
    "v": "groups m e",
    "dense": "n m",
    "relative": "heads w",
    "sink": "heads",
    "ids": "int n",
    "key_ids": "int m",
    "allowed": "bool heads n m",
}
IN_TE = SimpleNamespace(tanh=te.tanh, abs=te.abs, min=te.min, where=te.if_then_else)
IN_TORCH = SimpleNamespace(
    tanh=torch.tanh, abs=torch.abs, min=lambda a, b: a.clamp(max=b), where=torch.where
)

CHANGES = {
    "scale": lambda f, x, s, h, i, j: s / 3.0,
    "alibi": lambda f, x, s, h, i, j: s - (h + 1) * f.abs(i - j) * 0.03125,
    "soft cap": lambda f, x, s, h, i, j: 2 * f.tanh(s / 2),
    "dense bias": lambda f, x, s, h, i, j: s + x.dense[i, j],
    "relative bias": lambda f, x, s, h, i, j: s + x.relative[h, f.min(f.abs(i - j), 6)],
    "learned slope": lambda f, x, s, h, i, j: s + x.sink[h] * (i - j) * 0.0078125,
}
MASKS = {
    "causal": lambda x, h, i, j: j <= i,
    "window": lambda x, h, i, j: (j <= i + 3) & (i - j < 70),
    "prefix": lambda x, h, i, j: (j <= i) | (j < 9),
    "blocks": lambda x, h, i, j: i // 50 == j // 50,
    "late": lambda x, h, i, j: j > i + 130,
    "stripes": lambda x, h, i, j: (i + j) % 3 == h,
    "documents": lambda x, h, i, j: x.ids[i] == x.key_ids[j],
    "lengths": lambda x, h, i, j: j < x.ids[i] * 40,
    "given": lambda x, h, i, j: x.allowed[h, i, j],
}
TABLES = ("dots", "distances", "gated")
WEIGHTS = ("softmax", "safe softmax", "sink", "sigmoid", "squared softmax", "both ways")
ENDS = ("mix", "mix", "mix", "score", "shift", "largest")


@dataclass(frozen=True)
class Recipe:
    table: str = "dots"
    changes: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    weights: str = "softmax"
    end: str = "mix"
    grouped: bool = False

    @staticmethod
    def of(seed):
        rng = random.Random(seed)
        changes, masks = (tuple(rng.sample(sorted(x), rng.randint(0, 2))) for x in (CHANGES, MASKS))
        choices = rng.choice(WEIGHTS), rng.choice(ENDS), rng.random() < 0.3
        return Recipe(rng.choice(TABLES[:1] * 3 + TABLES), changes, masks, *choices)

    def __str__(self):
        parts = self.table, *self.changes, *self.masks, self.weights, self.end
        return ", ".join((*parts, *["grouped"] * self.grouped))

    @property
    def wrt(self):
        needs = {"dense bias": "dense", "relative bias": "relative", "learned slope": "sink"}
        more = {needs.get(change) for change in self.changes} | {self.weights}
        return tuple(n for n in SHAPES if n in more or n in "qk" or (n, self.end) == ("v", "mix"))

    def inputs(self, n, m, d=5, e=3, heads=2):
        groups = heads // 2 if self.grouped else heads
        shapes = (heads, n, d), (groups, m, d), (groups, m, e), (n, m), (heads, 7), (heads,)
        floats = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        floats[0] /= max(d, 1) ** 0.5
        allowed = (normal(heads, n, m) > -0.5) & (np.arange(m) // 64 != 1)
        return [*floats, np.arange(n) // 90, np.arange(m) // 100, allowed]

    def operator(self):
        @tvmops.operator(**SHAPES)
        def chain(q, k, v, dense, relative, sink, ids, key_ids, allowed):
            return self._declared(SimpleNamespace(**locals()))

        return chain

    def _declared(self, x):
        (heads, n, d), (groups, m, e) = x.q.shape, x.v.shape
        te.require(heads == groups * (1 + self.grouped), "the groups must fit the heads")

        def table(element):
            return te.compute((heads, n, m), element)

        def along(reducer, of, size=m):
            return lambda h, a: over(reducer, size, lambda b: of(h, a, b))

        def mask(h, i, j):
            return te.all(*(MASKS[name](x, h, i, j) for name in self.masks), i >= 0)

        def masked(value, otherwise):
            if not self.masks:
                return value
            return lambda *at: te.if_then_else(mask(*at), value(*at), otherwise)

        def changed(s, change):
            return lambda *at: change(IN_TE, x, s(*at), *at)

        def features(term):
            return table(
                lambda h, i, j: over(te.sum, d, lambda a: term(x.q[h, i, a], key(h, j, a)))
            )

        def key(h, j, a, of=x.k):
            return of[h // (heads // groups) if self.grouped else h, j, a]

        if self.table == "distances":
            s = features(lambda a, b: -(a - b) * (a - b))
        else:
            s = dots = features(lambda a, b: a * b)
        if self.table == "gated":
            gate = features(lambda a, b: te.tanh(a) * (b * b))
            s = table(lambda *at: dots(*at) * te.sigmoid(gate(*at)))
        for name in self.changes:
            s = table(changed(s, CHANGES[name]))
        plain, s = s, table(masked(s, -math.inf))

        def softmax(s, size, other, live):
            top = te.compute((heads, size), along(te.max, s, other))

            def level(h, i):
                if self.weights == "safe softmax":
                    return te.if_then_else(top[h, i] == -math.inf, 0, top[h, i])
                return te.max(top[h, i], x.sink[h]) if self.weights == "sink" else top[h, i]

            def share(h, i, j):
                return te.exp(s(h, i, j) - level(h, i))

            z = te.compute((heads, size), along(te.sum, share, other))
            if self.weights == "sink":
                return lambda h, i, j: share(h, i, j) / (z[h, i] + te.exp(x.sink[h] - level(h, i)))
            return lambda h, i, j: te.if_then_else(live(h, i, j), share(h, i, j) / z[h, i], 0)

        p = rows = softmax(s, n, m, mask)
        if self.weights == "sigmoid":
            p = table(lambda *at: te.sigmoid(s(*at)))
        elif self.weights == "squared softmax":
            p = table(lambda *at: te.tanh(rows(*at) * rows(*at)))
        elif self.weights == "both ways":
            columns = softmax(lambda h, j, i: s[h, i, j], m, n, lambda h, j, i: mask(h, i, j))
            p = table(lambda h, i, j: rows(h, i, j) + columns(h, j, i))

        if self.end == "score":
            term = masked(lambda *at: p(*at) * plain(*at), 0)
            return te.compute((heads, n), along(te.sum, term))
        if self.end == "largest":
            return te.compute((heads, n), along(te.max, lambda *at: p(*at) + plain(*at)))

        def mixed(h, i, c):
            def term(j):
                if self.end == "mix":
                    return p(h, i, j) * key(h, j, c, x.v)
                return p(h, i, j) * te.tanh(key(h, j, c) - x.q[h, i, c])

            return over(te.sum, m, term)

        return te.compute((heads, n, e if self.end == "mix" else d), mixed)

    def reference(self, *tensors):
        x = SimpleNamespace(**dict(zip(SHAPES, tensors, strict=True)))
        k, v = (t.repeat_interleave(1 + self.grouped, 0) for t in (x.k, x.v))
        at = torch.meshgrid(*map(torch.arange, x.allowed.shape), indexing="ij")
        s = x.q @ k.mT
        if self.table == "distances":
            s = -(x.q[:, :, None] - k[:, None]).square().sum(-1)
        elif self.table == "gated":
            s = s * (x.q.tanh() @ k.square().mT).sigmoid()
        for name in self.changes:
            s = CHANGES[name](IN_TORCH, x, s, *at)
        mask = torch.ones_like(x.allowed)
        for name in self.masks:
            mask = mask & MASKS[name](x, *at)

        def softmax(axis):
            return s.masked_fill(~mask, -1e300).softmax(axis) * mask

        p = softmax(-1)
        if self.weights == "sink":
            sinks = x.sink[:, None, None].expand(-1, s.shape[1], 1)
            p = torch.cat([s.masked_fill(~mask, -math.inf), sinks], -1).softmax(-1)[..., :-1]
        elif self.weights == "sigmoid":
            p = s.sigmoid() * mask
        elif self.weights == "squared softmax":
            p = (p * p).tanh()
        elif self.weights == "both ways":
            p = p + softmax(-2)
        if self.end == "shift":
            return (p[..., None] * (k[:, None] - x.q[:, :, None]).tanh()).sum(-2)
        return (
            p @ v
            if self.end == "mix"
            else (p * s).sum(-1)
            if self.end == "score"
            else (p + s).amax(-1)
        )

    def assert_right(self, operator, arrays):
        tensors = {name: torch.tensor(array) for name, array in zip(SHAPES, arrays, strict=True)}
        varied = [tensors[name].requires_grad_() for name in self.wrt]
        expected = self.reference(*tensors.values())
        upstream = normal(*expected.shape, seed=9)
        wanted = torch.autograd.grad(
            expected, varied, torch.tensor(upstream), materialize_grads=True
        )
        value, gradients = operator.value_and_grad(*arrays, wrt=self.wrt, upstream=upstream)
        for found, exact in zip((value, *gradients), (expected.detach(), *wanted), strict=True):
            size = max(float(exact.abs().max()), 1) if exact.numel() else 1
            np.testing.assert_allclose(found, exact.numpy(), rtol=0, atol=1e-12 * size)
