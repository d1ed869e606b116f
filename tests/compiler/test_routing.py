"""Scatters, top-k, random numbers and stopped gradients."""

import numpy as np
import pytest
from declaring import assert_close, assert_like_torch, normal

import tvmops
from tvmops import InvalidArgumentError, te
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.uniform import uniform


@tvmops.operator(x="n cols", ids="int n")
def segment_sum(x, ids, *, count: int = 5):
    return te.scatter((count, x.shape[1]), x.shape, lambda i, c: ((ids[i], c), x[i, c]))


def test_repeated_indices_add_up(on_target):
    def reference(x, ids):
        return x.new_zeros(5, x.shape[1]).index_add(0, ids, x)

    for n, cols in (40, 1), (40, 37), (0, 8), (3, 1100):
        assert_like_torch(on_target(segment_sum), reference, normal(n, cols), np.arange(n) ** 2 % 5)


@pytest.mark.parametrize("cols", [1, 16])
def test_a_million_terms_in_one_element_keep_their_digits(cols):
    x = np.full((10**6, cols), 0.1, "float32")
    assert_close(segment_sum(x, np.zeros(len(x), int))[0], float(x[0, 0]) * len(x), 1e-7)


def test_a_bad_index_gives_its_position_and_nothing_is_written():
    out = np.ones((5, 8))
    with pytest.raises(InvalidArgumentError, match=r"ids\[2\] is 5"):
        segment_sum(normal(4, 8), [0, 4, 5, -1], out=out)
    assert (out == 1).all()


def test_on_cuda_a_bad_index_gives_nan():
    value = OnGpu(segment_sum, Emulator())(normal(4, 8), np.array([0, 4, 5, -1]))
    assert np.isnan(value).all()


@tvmops.operator(x="*rows n")
def best(x, *, k: int):
    return te.topk(x, k)


def test_top_k(on_target):
    for n, k in (300, 7), (90, 90), (5, 1), (70, 0), (2100, 3), (2100, 70):
        assert_like_torch(on_target(best), lambda x, k: tuple(x.topk(k)), normal(5, n), k=k)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "k"), [(60, 60), (600, 600), (6000, 300), (60000, 100)])
def test_top_k_puts_nan_first_and_keeps_the_order_of_ties(dtype, n, k):
    x = np.round(normal(3, n) * 2).astype(dtype)  # It has both zeros.
    x[0, [1, 4]], x[1], x[2, ::2] = (np.nan, -np.nan), -np.inf, np.inf
    assert (
        best(x, k=k)[1] == np.argsort(-np.nan_to_num(x, nan=99, posinf=50), kind="stable")[:, :k]
    ).all()


@pytest.mark.parametrize("k", [4, -1])
def test_k_must_fit_its_axis(k):
    with pytest.raises(InvalidArgumentError, match=r"k of te\.topk|negative"):
        best(normal(2, 3), k=k)


@tvmops.operator(x="n m", seed="int")
def noisy(x, seed):
    return te.compute(x.shape, lambda i, j: x[i, j] * te.uniform(seed(), i, j))


def test_random_numbers_are_the_same_on_every_target_and_in_the_gradient(on_target):
    value, gradient = on_target(noisy).value_and_grad(np.ones((3, 70), "float32"), np.array(-7))
    assert_close([value, gradient], [uniform(-7, *np.ogrid[:3, :70])] * 2, 0)


def test_random_numbers_are_uniform_and_unrelated():
    drawn = np.array([noisy(np.ones((512, 512), "float32"), seed) for seed in (0, 1)], float)
    counts = np.bincount((drawn * 256).astype(int).ravel(), minlength=256)
    assert len(counts) == 256 and 180 < counts.var() / counts.mean() * 256 < 340  # Chi-squared.
    for axis in range(3):
        assert abs(np.corrcoef(drawn.ravel(), np.roll(drawn, 1, axis).ravel())[0, 1]) < 0.008


def test_the_checker_holds_a_stopped_value_constant():
    @tvmops.operator(x="n")
    def damped(x):
        return te.compute(x.shape, lambda i: x[i] * te.stop_gradient(te.exp(x[i])))

    assert_like_torch(damped, lambda x: x * x.exp().detach(), normal(9))
    tvmops.check_grad(damped, (normal(9),))
    damped.gradient(lambda upstream, x: {"x": upstream})
    with pytest.raises(AssertionError):
        tvmops.check_grad(damped, (normal(9),))
