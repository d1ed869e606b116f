"""Chains of products, maps and reductions, against PyTorch in float64."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from contractions import guarded
from declaring import assert_close, assert_like_torch, normal, over
from random_chains import Recipe
from schedule_tools import Scheduled

import tvmops
from tvmops import te
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.ir.graph import TRUE
from tvmops.ir.program import formula
from tvmops.passes.fuse import nests
from tvmops.passes.memory import size_in_bytes
from tvmops.runtime.formulas import evaluate
from tvmops.runtime.variant import plain_variant
from tvmops.schedules.chain import chain
from tvmops.schedules.cpu.schedule import Machine

# Queries, keys and widths: dots, ragged tiles, several blocks, parts, and empty axes.
SIZES = ((5, 7), (1, 200), (130, 3), (70, 65, 17, 33), (300, 1100), (0, 4), (4, 5, 0, 0))


def seeds(quick, count):
    slow = (pytest.param(s, marks=pytest.mark.thorough) for s in range(count) if s not in quick)
    return [*quick, *slow]


def plan(operator, wrt, options=None, **sizes):
    """Return the nests that run at these sizes, and the bytes of the largest temporary."""
    variant = replace(plain_variant(operator._signature, "float32", {}, {}), gradients=wrt)
    known = {f"#{name}": size for name, size in sizes.items()} | (options or {})
    found = nests(operator._program(variant).function)
    found = [nest for nest in found if evaluate(formula(nest.when), known)]
    stored = (s.buffer for nest in found for s in nest.stores if s.buffer.temporary)
    return found, max(
        (evaluate(formula(size_in_bytes(buffer)), known) for buffer in stored), default=0
    )


@pytest.mark.parametrize("seed", seeds([0, 12], 60))
def test_random_chains(seed):
    recipe = Recipe.of(seed)
    operator = recipe.operator()
    for sizes in SIZES:
        recipe.assert_right(operator, recipe.inputs(*sizes))


@pytest.mark.parametrize("seed", seeds([7, 36], 60))
def test_random_chains_under_cuda_emulation(seed):
    recipe = Recipe.of(seed)
    operator = OnGpu(recipe.operator(), Emulator())
    for sizes in (5, 7), (9, 33, 40, 140):
        recipe.assert_right(operator, recipe.inputs(*sizes))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "machine", [(Machine(4, 4, 16), "x86-64-v3"), (Machine(2, 2), "x86-64-v2")]
)
def test_narrower_vectors(machine):
    recipe = Recipe("gated", ("alibi", "dense bias"), ("window", "given"), "sink")
    operator = Scheduled(recipe.operator(), *machine)
    for sizes in SIZES:
        recipe.assert_right(operator, recipe.inputs(*sizes))


@pytest.mark.parametrize("seed", range(0, 24, 3))
def test_no_table_is_stored(seed):
    recipe = Recipe.of(seed)
    recipe = replace(recipe, changes=tuple(c for c in recipe.changes if c != "dense bias"))
    sizes = {
        "heads": 2,
        "groups": 2 - recipe.grouped,
        "n": 10**5,
        "m": 10**5,
        "d": 8,
        "e": 8,
        "w": 7,
    }
    assert plan(recipe.operator(), recipe.wrt, **sizes)[1] <= 2 * 10**5 * 8 * 4


@tvmops.operator(q="n d", k="m d", v="m e", first="int n", end="int n")
def ranged(q, k, v, first, end):
    """Query i sees the keys from first[i] to end[i]. Only the scores have the mask."""
    (n, d), (m, e) = q.shape, v.shape
    dots = te.compute((n, m), lambda i, j: over(te.sum, d, lambda a: q[i, a] * k[j, a]))
    seen = te.compute((n, m), lambda i, j: te.all(first[i] <= j, j < end[i]))
    s = te.compute((n, m), lambda i, j: te.if_then_else(seen[i, j], dots[i, j], -math.inf))
    p = tvmops.softmax(s)
    mixed = te.compute((n, e), lambda i, c: over(te.sum, m, lambda j: p[i, j] * v[j, c]))
    return te.compute((n, e), lambda i, c: te.if_then_else(first[i] < end[i], mixed[i, c], 0))


def ranged_in_torch(q, k, v, first, end):
    seen = (first[:, None] <= torch.arange(len(k))) & (torch.arange(len(k)) < end[:, None])
    return ((q @ k.T).masked_fill(~seen, -1e300).softmax(-1) * seen) @ v


def ranges(n=150, m=400):
    """Some rows are empty, the first tiles of all are, and no row sees key 300 or the last 30."""
    first = 130 + np.arange(n) % 90
    end = np.where(np.arange(n) % 7 == 3, 0, first + np.arange(n) % 70)
    first[-1], end[-1] = 301, m - 30
    return normal(n, 9), normal(m, 9), normal(m, 20), first, end


def everything(operator, *arrays):
    upstream = normal(len(arrays[0]), arrays[2].shape[1], seed=3)
    value, gradients = operator.value_and_grad(*arrays, wrt=(0, 1, 2), upstream=upstream)
    return value, *gradients


def test_attention_takes_one_pass_each_way():
    found, _ = plan(ranged, ("q", "k", "v"), n=99, m=99, d=8, e=8)
    forward, backward = (chain(nest) for nest in found if nest.kind == "chain")
    assert (len(forward.tables), len(forward.peaks), len(backward.tables)) == (1, 1, 2)
    assert TRUE not in (forward.live, backward.live)


def test_nothing_under_a_mask_counts(on_target):
    operator, arrays = on_target(ranged), ranges(40)
    assert_like_torch(operator, ranged_in_torch, *arrays)
    clean, (q, k, v, first, end) = everything(operator, *arrays), arrays
    for bad in np.nan, np.inf:
        k[:130] = k[300] = k[-30:] = v[:130] = v[300] = v[-30:] = q[first >= end] = bad
        for found, expected in zip(everything(operator, *arrays), clean, strict=True):
            assert_close(found, expected, 0)


def test_a_bad_value_reaches_exactly_the_rows_that_see_it():
    q, k, v, first, end = ranges()
    v[200, 4] = np.nan
    spoilt = np.isnan(everything(ranged, q, k, v, first, end)[0])
    assert (spoilt[:, 4] == ((first <= 200) & (end > 200))).all()
    assert spoilt.sum() == spoilt[:, 4].sum() > 0


def test_very_low_scores_still_beat_masked_ones():
    q, k, v, first, end = ranges()
    q[:], k[:] = 0, 0
    q[:, 0], k[:, 0] = -1e150, 1e100 * (2 + np.arange(len(k)))
    assert_close(everything(ranged, q, k, v, first, end)[0], v[first] * (first < end)[:, None])


def test_scores_that_are_all_minus_infinity_give_nan_as_the_formula_does(on_target):
    q, k, v, first, end = ranges(5)
    q[1], k[:, 0] = [-np.inf, *[0] * 8], 1
    value = everything(on_target(ranged), q, k, v, first, end)[0]
    assert np.isnan(value[1]).all() and np.isfinite(np.delete(value, 1, 0)).all()


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_outside_an_array(at_end):
    arrays = ranges(67, 371)
    found = everything(ranged, *(guarded(array, at_end) for array in arrays))
    assert all((a == b).all() for a, b in zip(found, everything(ranged, *arrays), strict=True))


def test_the_bits_do_not_depend_on_the_threads():
    arrays = (
        normal(700, 16),
        normal(3000, 16),
        normal(3000, 5),
        np.zeros(700, int),
        np.arange(700) * 4,
    )
    found, usual = [], tvmops.get_num_threads()
    try:
        for threads in 1, 2, 5:
            tvmops.set_num_threads(threads)
            found.append(b"".join(array.tobytes() for array in everything(ranged, *arrays)))
    finally:
        tvmops.set_num_threads(usual)
    assert len(set(found)) == 1


def test_a_long_row_of_equal_terms_keeps_its_digits():
    m = 2_000_000
    q, k, v = np.ones((5, 1), "f"), np.zeros((m, 1), "f"), np.full((m, 2), 0.1, "f")
    assert_close(ranged(q, k, v, [0] * 5, [m] * 5), np.full((5, 2), 0.1), 2e-7)


def test_a_result_may_overwrite_an_input():
    q, _, v, first, end = ranges()
    q = normal(len(q), 20)
    expected = ranged(q, v, v, first, end)
    assert (ranged(q, v, v, first, end, out=q) == expected).all()


def products(x, y, term=lambda a, b: a * b):
    shape = x.shape[0], y.shape[0]
    return te.compute(
        shape, lambda i, j: over(te.sum, x.shape[1], lambda a: term(x[i, a], y[j, a]))
    )


@tvmops.operator(x="n d", y="n d")
def contrastive(x, y):
    by_row, by_column = (tvmops.log_softmax(products(x, y), axis=axis) for axis in (1, 0))
    return te.compute(
        (), lambda: over(te.sum, x.shape[0], lambda i: by_row[i, i] + by_column[i, i])
    )


@tvmops.operator(x="n d", y="m d")
def nearest(x, y):
    far = products(x, y, lambda a, b: (a - b) * (a - b))
    return te.compute(x.shape[:1], lambda i: over(te.min, y.shape[0], lambda j: far[i, j]))


def test_a_loss_that_is_normalised_along_both_axes():
    def reference(x, y):
        return sum((x @ y.T).log_softmax(axis).diag().sum() for axis in (0, 1))

    assert_like_torch(contrastive, reference, normal(333, 7), normal(333, 7, seed=1))
    assert plan(contrastive, ("x", "y"), n=10**5, d=8)[1] <= 10**5 * 8 * 4


def test_a_nearest_neighbour_shares_its_gradient_between_ties():
    for n, m, d in (3, 90, 2), (200, 300, 3), (20, 10, 900):
        x, y = normal(n, d), normal(m, d).repeat(2, 0)
        assert_like_torch(nearest, lambda x, y: (x[:, None] - y).square().sum(-1).amin(1), x, y)
    assert plan(nearest, ("x", "y"), n=10**5, m=10**5, d=8)[1] <= 10**5 * 8 * 4


@tvmops.operator(x="n d", up="m d", down="m e")
def layers(x, up, down):
    h = products(x, up)
    shape = x.shape[0], down.shape[1]
    return te.compute(
        shape, lambda i, c: over(te.sum, up.shape[0], lambda j: te.tanh(h[i, j]) * down[j, c])
    )


def test_a_layer_is_stored_unless_it_is_far_wider_than_its_input():
    kinds = functools.partial(plan, layers, ("x", "up", "down"), n=1000, d=64, e=64)
    assert "chain" not in {nest.kind for nest in kinds(m=512)[0]}
    assert "product" not in {nest.kind for nest in kinds(m=513)[0]}
    for m in 40, 41:
        arrays = normal(70, 5), normal(m, 5), normal(m, 9)
        assert_like_torch(layers, lambda x, up, down: (x @ up.T).tanh() @ down, *arrays)


@tvmops.operator(x="batch n w", to_q="w w", to_k="w w", to_v="w w", back="w w")
def block(x, to_q, to_k, to_v, back, *, heads: int = 2):
    """Attention between its four projections, with the heads packed in one axis."""
    batch, n, w = x.shape
    d = w // heads

    def project(y, matrix):
        return te.compute(
            x.shape, lambda b, i, c: over(te.sum, w, lambda a: y[b, i, a] * matrix[a, c])
        )

    def dot(b, h, i, j):
        return over(te.sum, d, lambda a: q[b, i, h * d + a] * k[b, j, h * d + a])

    def mix(b, i, c):
        return over(te.sum, n, lambda j: p[b, c // d, i, j] * v[b, j, c])

    q, k, v = (project(x, matrix) for matrix in (to_q, to_k, to_v))
    p = tvmops.softmax(te.compute((batch, heads, n, n), dot))
    return project(te.compute(x.shape, mix), back)


def test_packed_heads_are_not_stored():
    wrt = ("x", "to_q", "to_k", "to_v", "back")
    assert plan(block, wrt, {"heads": 2}, batch=1, n=10**5, w=8)[1] <= 10**5 * 8 * 8


@pytest.mark.thorough
def test_a_whole_attention_block():
    def reference(x, *matrices, heads):
        q, k, v = ((x @ m).unflatten(2, (heads, -1)).transpose(1, 2) for m in matrices[:3])
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2) @ matrices[3]

    for batch, n, w, heads in (2, 70, 12, 3), (1, 5, 4, 4), (0, 5, 4, 2), (2, 64, 64, 4):
        matrices = (normal(w, w, seed=seed) / w for seed in range(4))
        assert_like_torch(block, reference, normal(batch, n, w), *matrices, heads=heads)


@tvmops.operator(hidden="batch n d", matrix="m d", tokens="int batch n")
def next_token(hidden, matrix, tokens):
    (batch, n, d), m = hidden.shape, matrix.shape[0]

    def logit(b, t, c):
        return over(te.sum, d, lambda a: hidden[b, t, a] * matrix[c, a])

    log_p = tvmops.log_softmax(te.compute((batch, n, m), logit))
    return te.compute((batch, n - 1), lambda b, t: log_p[b, t, tokens[b, t + 1]])


def test_a_head_that_picks_the_next_token():
    def reference(hidden, matrix, tokens):
        return (hidden @ matrix.T).log_softmax(-1)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]

    tokens = np.arange(140).reshape(2, 70) * 7 % 300
    assert_like_torch(next_token, reference, normal(2, 70, 5), normal(300, 5), tokens)
    sizes = {"batch": 2, "n": 10**5, "m": 10**5, "d": 8}
    assert plan(next_token, ("hidden", "matrix"), **sizes)[1] <= 2 * 10**5 * 8 * 8


def test_a_mask_of_the_keys_alone_skips_tiles_both_ways():
    @tvmops.operator(q="n d", k="m d", v="m e", length="int")
    def padded(q, k, v, length):
        dots, (m, e) = products(q, k), v.shape
        s = te.compute(
            dots.shape, lambda i, j: te.if_then_else(j < length(), dots[i, j], -math.inf)
        )
        p = tvmops.softmax(s)
        return te.compute(
            (q.shape[0], e), lambda i, c: over(te.sum, m, lambda j: p[i, j] * v[j, c])
        )

    found, _ = plan(padded, ("q", "k", "v"), n=99, m=99, d=8, e=8)
    assert [chain(nest).live is TRUE for nest in found if nest.kind == "chain"] == [False, False]
