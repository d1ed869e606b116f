"""The CPU's rule for products, against PyTorch in float64."""

import functools
import itertools
import random
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from contractions import conv1d, conv3d, conv_transpose1d, einsum, guarded
from declaring import assert_like_torch, normal, over
from schedule_tools import Scheduled

import tvmops
from tvmops import te
from tvmops.frontend.sources import find
from tvmops.passes.fuse import nests
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import plain_variant
from tvmops.schedules.contraction import contraction
from tvmops.schedules.cpu.schedule import Machine

EDGES = (0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65)
BLOCK_EDGES = (127, 129, 255, 257, 383, 385, 1025, 3100)
PRODUCT, BY_ROWS = einsum("ik,kj->ij"), einsum("ik,jk->ij")
CONV2D = find(f"{Path(__file__).parents[2]}/examples/conv2d.py:conv2d")


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def single(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float32)


def assert_product(found, a, b):
    a, b = a.astype(float), b.astype(float)
    assert (np.abs(found - a @ b) <= 2e-5 * (np.abs(a) @ np.abs(b))).all()


def random_equation(rng):
    """Each axis is of the batch, the rows, the columns or the sum, and lies anywhere."""
    batch, rows, columns, summed = (
        list(names[: rng.randint(least, 2)])
        for names, least in (("ab", 0), ("ij", 1), ("mn", 1), ("kl", 1))
    )
    lists = batch + rows + summed, batch + columns + summed, batch + rows + columns
    left, right, result = ("".join(rng.sample(axes, len(axes))) for axes in lists)
    return f"{left},{right}->{result}"


@pytest.mark.parametrize(
    "equation",
    [
        "ik,kj->ij",
        "bik,k,bjk->bij",
        *(random_equation(random.Random(seed)) for seed in range(2)),
        *thorough(*(random_equation(random.Random(seed)) for seed in range(2, 20))),
    ],
)
def test_contractions_at_the_edges_of_tiles_and_blocks(equation):
    operator, rng = einsum(equation), random.Random(equation)
    operands = equation.split("->")[0].split(",")
    axes = sorted(set("".join(operands)))
    for turn in range(40):
        sizes = {axis: rng.randint(1, 3) for axis in axes}
        sizes |= {axis: rng.choice(EDGES) for axis in rng.sample(axes, 3)}
        sizes |= {rng.choice(axes): rng.choice(BLOCK_EDGES)} if turn % 4 == 0 else {}
        if np.prod(list(sizes.values())) < 2e7:
            arrays = (normal(*map(sizes.get, own), seed=n) for n, own in enumerate(operands))
            arrays = [guarded(array / 8, turn % 2) for array in arrays]
            assert_like_torch(operator, functools.partial(torch.einsum, equation), *arrays)


def window(rng):
    return {
        "stride": rng.randint(1, 3),
        "padding": rng.randint(0, 2),
        "dilation": rng.randint(1, 3),
    }


def test_convolutions_with_options_at_run_time():
    rng = random.Random(0)
    for turn in range(40):
        groups, share, filters = (
            rng.choice((1, 1, 2, 5)),
            rng.choice((1, 3, 50)),
            rng.choice((1, 2, 7)),
        )
        x = normal(rng.randint(1, 3), groups * share, rng.randint(7, 12), rng.choice(EDGES[6:]))
        weight = normal(groups * filters, share, rng.randint(1, 3), rng.randint(1, 3))
        arrays = (guarded(array, turn % 2) for array in (x, weight))
        assert_like_torch(CONV2D, F.conv2d, *arrays, **window(rng), groups=groups)


@pytest.mark.parametrize("operator", [conv1d, conv_transpose1d], ids=lambda op: op.__name__)
def test_windows_along_one_axis(operator):
    rng, reference = random.Random(1), getattr(F, operator.__name__)
    for turn in range(40):
        channels, filters = rng.choice(EDGES[1:]), rng.choice(EDGES[1:])
        x = normal(2, channels, rng.choice((13, 16, 17, 33, 300))) / 8
        pair = (filters, channels) if operator is conv1d else (channels, filters)
        arrays = (guarded(array, turn % 2) for array in (x, normal(*pair, rng.randint(1, 5))))
        assert_like_torch(operator, reference, *arrays, **window(rng))


@pytest.mark.thorough
def test_a_window_in_three_dimensions_with_a_constant_stride():
    arrays = normal(2, 5, 6, 7, 19), normal(9, 5, 2, 3, 3)
    assert_like_torch(conv3d, F.conv3d, *arrays, stride=2, padding=1)


def test_a_stride_that_is_not_positive_follows_the_formula():
    @tvmops.operator(x="n c w", weight="f c s")
    def sampled(x, weight, *, stride: int = 1):
        c, r = te.reduce_axis((0, x.shape[1])), te.reduce_axis((0, weight.shape[2]))
        shape = x.shape[0], weight.shape[0], 3
        return te.compute(
            shape, lambda n, f, i: te.sum(x[n, c, 4 + i * stride + r] * weight[f, c, r], [c, r])
        )

    def reference(x, weight, stride):
        windows = torch.stack([x[..., 4 + i * stride :][..., :2] for i in range(3)], -1)
        return torch.einsum("ncri,fcr->nfi", windows, weight)

    for stride in -2, 0, 2:
        assert_like_torch(sampled, reference, normal(2, 3, 11), normal(4, 3, 2), stride=stride)


def test_grouped_heads():
    @tvmops.operator(q="heads i d", k="shared j d")
    def scores(q, k):
        each = q.shape[0] // k.shape[0]
        return te.compute(
            (q.shape[0], q.shape[1], k.shape[1]),
            lambda h, i, j: over(te.sum, q.shape[2], lambda d: q[h, i, d] * k[h // each, j, d]),
        )

    def reference(q, k):
        return q @ k.repeat_interleave(len(q) // len(k), 0).mT

    for heads, shared, rows in (6, 2, 7), (3, 3, 1), (4, 1, 20), (16 * 101, 16, 7):
        assert_like_torch(scores, reference, normal(heads, rows, 19), normal(shared, 33, 19))


def test_a_factor_that_does_not_vary_leaves_the_sum():
    @tvmops.operator(x="n k", w="o k", scale="o groups")
    def scaled(x, w, scale):
        def element(n, o):
            return over(te.sum, x.shape[1], lambda k: x[n, k] * w[o, k] * scale[o, k // 4])

        return te.compute((x.shape[0], w.shape[0]), element)

    def reference(x, w, scale):
        return x @ (w * scale.repeat_interleave(4, 1)).T

    variant = replace(plain_variant(scaled._signature, "float64", {}, {}), gradients=("scale",))
    products = [n for n in nests(scaled._program(variant).function) if n.kind == "product"]
    assert len(products) == 2 and all(contraction(nest).left for nest in products)
    assert_like_torch(scaled, reference, normal(7, 20), normal(9, 20), normal(9, 5))
    infinite = np.full((9, 20), np.inf)
    _, gradients = scaled.value_and_grad(normal(0, 20), infinite, normal(9, 5), wrt=(0, 1, 2))
    assert not any(gradient.any() for gradient in gradients)


def test_a_term_with_no_two_sides():
    @tvmops.operator(a="m d", b="n d")
    def distances(a, b):
        def element(i, j):
            return over(te.sum, a.shape[1], lambda k: te.abs(a[i, k] - b[j, k]))

        return te.compute((a.shape[0], b.shape[0]), element)

    for m, n, d in (5, 37, 3), (3, 300, 21), (70, 2, 300):
        arrays = guarded(normal(m, d), True), guarded(normal(n, d, seed=1), True)
        assert_like_torch(distances, functools.partial(torch.cdist, p=1), *arrays)


SHAPES = [(1, 700, 150), (2, 33, 4200), (150, 700, 1), (50, 400, 70), (7, 3100, 9), (13, 17, 300)]


@pytest.mark.parametrize("level", ["x86-64-v4", "x86-64-v3", "x86-64-v2"])
def test_each_method_at_each_level(level):
    lanes, registers = {"x86-64-v4": (16, 32), "x86-64-v3": (8, 16), "x86-64-v2": (4, 16)}[level]
    target = level if level in runnable_levels() else None  # LLVM then splits the vectors.
    plain, by_rows = (
        Scheduled(op, Machine(lanes, 2, registers), target) for op in (PRODUCT, BY_ROWS)
    )
    for m, k, n in SHAPES:
        a, b = guarded(single(m, k), True), guarded(single(k, n), True)
        assert_product(plain(a, b), a, b)
        assert_product(by_rows(a, guarded(b.T, True)), a, b)


def test_thin_products_with_any_remainder_of_rows_and_terms():
    for m, k, n in itertools.product((1, 2), (1, 3, 4, 6, 37), (1, 3, 4, 6, 37)):
        for rows, columns in (m, n), (n, m):
            a, b = guarded(single(rows, k), True), guarded(single(k, columns), True)
            assert_product(PRODUCT(a, b), a, b)
            assert_product(BY_ROWS(a, guarded(b.T, True)), a, b)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, *thorough(np.float16)])
def test_16_bit_operands_are_summed_in_float32(dtype):
    for m, k, n in SHAPES:
        a, b = (guarded(single(*shape).astype(dtype), True) for shape in ((m, k), (k, n)))
        exact = a.astype(float) @ b.astype(float)
        np.testing.assert_allclose(
            PRODUCT(a, b).astype(float), exact, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-3
        )


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 20), (7, 5)])
def test_a_million_terms_keep_their_accuracy(m, n):
    """Equal terms are the worst case, since their roundings do not cancel."""
    a, b = np.full((m, 10**6), 0.1, np.float32), np.full((10**6, n), 0.7, np.float32)
    assert_product(PRODUCT(a, b), a, b)
    assert_product(BY_ROWS(a, np.ascontiguousarray(b.T)), a, b)


def test_the_bits_are_the_same_at_any_thread_count():
    cases = [(PRODUCT, single(m, k), single(k, n)) for m, k, n in [*SHAPES, (300, 900, 700)]]
    cases += [
        (PRODUCT, single(40, 30000), single(30000, 50)),
        (BY_ROWS, single(1, 9000), single(900, 9000)),
    ]
    before, found = tvmops.get_num_threads(), []
    try:
        for threads in 1, 2, 3, 8:
            tvmops.set_num_threads(threads)
            found.append([operator(a, b).tobytes() for operator, a, b in cases])
    finally:
        tvmops.set_num_threads(before)
    assert all(bits == found[0] for bits in found)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_number_reaches_only_its_own_row_or_column(bad):
    for m, k, n in SHAPES:
        a, b = single(m, k), single(k, n)
        a[-1, -1] = b[0, -1] = bad
        spoilt = np.zeros((m, n), bool)
        spoilt[-1] = spoilt[:, -1] = True
        assert (np.isfinite(PRODUCT(a, b)) == ~spoilt).all()
        assert (np.isfinite(BY_ROWS(a, np.ascontiguousarray(b.T))) == ~spoilt).all()


@pytest.mark.parametrize("filters", [1, 9])
def test_an_infinite_weight_does_not_meet_a_term_that_is_left_out(filters):
    x, weight = normal(2, 3, 40), normal(filters, 3, 3)
    x[0, 0, 5] = -0.0
    options = {"wrt": (0, 1), "upstream": normal(2, filters, 40), "padding": 1}
    clean, _ = conv1d.value_and_grad(x, weight, **options)
    weight[0, 0, 0] = np.inf
    value, (d_x, _) = conv1d.value_and_grad(x, weight, **options)
    assert (value[:, 0, 0] == clean[:, 0, 0]).all() and (value[:, 1:] == clean[:, 1:]).all()
    assert not np.isfinite(value[:, 0, 1:]).any()
    assert np.isfinite(d_x[:, 0, -1]).all() and not np.isfinite(d_x[:, 0, :-1]).any()


def test_a_result_may_overwrite_an_operand():
    a, b = single(70, 70), single(70, 70, seed=1)
    expected = PRODUCT(a, b)
    assert (PRODUCT(a, b, out=a) == expected).all()
