"""A declared sum is computed once, and a stage is read only inside itself."""

import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, normal, of_rows, over
from tvm import te, topi

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu


def products(x, y):
    shape = x.shape[0], y.shape[0]

    def element(a, b):
        return over(te.sum, x.shape[1], lambda k: x[a, k] * y[b, k])

    return te.compute(shape, element, "products")


@tvmops.operator(x="a k", y="b k")
def best_match(x, y, *, least=False):
    scores, extreme = products(x, y), te.min if least else te.max
    return te.compute(y.shape[:1], lambda b: over(extreme, x.shape[0], lambda a: scores[a, b]))


@pytest.mark.parametrize("least", [False, True])
def test_an_extreme_of_a_product(on_target, least):
    def reference(x, y, least):
        return (x @ y.T).amin(0) if least else (x @ y.T).amax(0)

    x, y = normal(8, 128), normal(100, 128)
    assert_like_torch(on_target(best_match), reference, x, y, least=least)


def test_each_gradient_of_a_maximum_of_a_product_alone():
    x, y = normal(8, 128).astype(np.float32), normal(100, 128).astype(np.float32)
    winners = (x @ y.T).argmax(0)
    np.testing.assert_array_equal(best_match.value_and_grad(x, y, wrt="y")[1], x[winners])
    assert_close(best_match.value_and_grad(x, y)[1], np.eye(8)[winners].T @ y, 1e-5)


@tvmops.operator(x="n")
def best_window(x, *, width=100):
    count = x.shape[0] - width + 1
    sums = te.compute((count,), lambda i: over(te.sum, width, lambda k: x[i + k]), "sums")
    return te.compute((), lambda: over(te.max, count, lambda i: sums[i]))


def test_the_largest_sum_over_a_window(on_target):
    for seed in range(50):
        x = normal(300, seed=seed)
        assert_like_torch(on_target(best_window), lambda x: x.unfold(0, 100, 1).sum(1).max(), x)


def test_the_largest_step_between_row_sums(on_target):
    @tvmops.operator(x="rows cols")
    def largest_step(x):
        sums = of_rows(te.sum, x)
        return te.compute((), lambda: over(te.max, x.shape[0] - 1, lambda r: sums[r + 1] - sums[r]))

    for seed in range(10):
        x = normal(30, 300, seed=seed)
        assert_like_torch(on_target(largest_step), lambda x: x.sum(1).diff().max(), x)


def test_sums_that_the_declaration_compares_with_each_other(on_target):
    @tvmops.operator(x="rows cols")
    def ranks(x):
        sums = of_rows(te.sum, x)

        def rank(r):
            return over(te.sum, x.shape[0], lambda j: sums[x.shape[0] - 1 - j] < sums[r])

        return te.compute(sums.shape, rank)

    x = normal(40, 300).astype(np.float32)
    expected = x.sum(1, np.float64).argsort().argsort()
    np.testing.assert_array_equal(on_target(ranks)(x), expected)


def test_the_root_of_a_gap_below_the_largest_sum_is_never_nan():
    @tvmops.operator(x="a k", y="b k")
    def distances(x, y):
        scores = products(x, y)
        top = te.compute(y.shape[:1], lambda b: over(te.max, x.shape[0], lambda a: scores[a, b]))
        return te.compute(scores.shape, lambda a, b: te.sqrt(top[b] - scores[a, b]))

    assert (distances(normal(8, 128), normal(100, 128)).min(0) == 0).all()


def test_a_stored_sum_is_not_read_where_its_branch_is_not_taken(on_target):
    @tvmops.operator(x="rows cols", places="int n")
    def picked(x, places):
        sums = of_rows(te.sum, x)

        def element(i):
            valid = te.all(places[i] >= 0, places[i] + 1 < x.shape[0])
            return te.if_then_else(valid, sums[places[i]] * sums[places[i] + 1], 0)

        return te.compute(places.shape, element)

    x, places = normal(5, 40), np.array([3, 2**40, -(2**50), 0] * 9)
    total = x.sum(1)
    assert_close(on_target(picked)(x, places), [total[3] * total[4], 0, 0, total[0] * total[1]] * 9)
    assert not on_target(picked)(x[:0], places).any()


@tvmops.operator(x="n")
def from_pair(x, *, shift=0):
    pair = te.compute((2,), lambda i: x[0] + i, "pair")
    return te.compute((2,), lambda i: pair[i + shift])


@pytest.mark.parametrize("shift", [1, -1])
def test_a_stage_read_outside_itself_by_a_loop(shift):
    x = np.ones(5)
    assert from_pair(x).tolist() == [1, 2]
    for call in from_pair, from_pair.value_and_grad:
        with pytest.raises(tvmops.InvalidArgumentError, match=r"outside the stage pair: .* 0 to 1"):
            call(x, shift=shift)
    assert np.isnan(OnGpu(from_pair, Emulator())(x, shift=shift)).any()


def test_a_stage_read_outside_itself_by_data():
    @tvmops.operator(x="n", places="int m")
    def from_first_half(x, places):
        half = te.compute((x.shape[0] // 2,), lambda i: x[i], "half")
        return te.compute(places.shape, lambda i: half[places[i]])

    with pytest.raises(tvmops.InvalidArgumentError, match=r"places\[1\] is 2, but the stage half"):
        from_first_half(np.arange(4.0), [1, 2])
    found = OnGpu(from_first_half, Emulator())(np.arange(4.0), np.array([1, 2]))
    np.testing.assert_array_equal(found, [1, np.nan])


def test_a_stage_that_guards_its_own_reads_is_still_checked():
    @tvmops.operator(x="n")
    def padded(x):
        n = x.shape[0]
        same = te.compute((n,), lambda i: te.if_then_else(i < n, x[i], 0))
        return te.compute((n + 1,), lambda i: same[i])

    with pytest.raises(tvmops.InvalidArgumentError, match="reads outside the stage"):
        padded(np.ones(3))


def test_rows_and_columns_that_are_fewer_or_more_than_the_inputs(on_target):
    @tvmops.operator(x="rows cols")
    def all_but_last(x):
        return te.compute((x.shape[0] - 1,), lambda r: over(te.sum, x.shape[1], lambda k: x[r, k]))

    @tvmops.operator(x="n")
    def lengthened(x):
        n = x.shape[0]
        return te.compute((n + 2**20,), lambda i: te.if_then_else(i < n, x[i], 0))

    assert_like_torch(on_target(all_but_last), lambda x: x[:-1].sum(1), normal(5, 300))
    assert_close(on_target(lengthened)(normal(9)), np.pad(normal(9), (0, 2**20)))


NEGATIVE = {
    "reshape": lambda x: topi.reshape(x, (-1, 2)),
    "slice": lambda x: topi.strided_slice(x, [0], [-1], [1]),
    "slice with a step": lambda x: topi.strided_slice(x, [1], [-2], [2]),
    "summed": lambda x: topi.sum(topi.reshape(x, (-1, 2))),
}


@pytest.mark.parametrize("name", NEGATIVE)
def test_a_stage_of_negative_size(name):
    @tvmops.operator(x="n")
    def negative(x):
        return NEGATIVE[name](x)

    with pytest.raises(tvmops.Error, match=r"negative: .*the stage \w+ has an axis of size -"):
        negative(np.arange(6.0))


def test_a_size_that_is_negative_for_some_calls(on_target):
    with pytest.raises(tvmops.InvalidArgumentError, match=r"n = 5 and width = 7, .*sums .* -1"):
        on_target(best_window)(np.ones(5), width=7)


@pytest.mark.parametrize("clamped", [False, True])
def test_a_stage_is_empty_if_its_input_is_or_if_it_asks_to_be(clamped):
    @tvmops.operator(x="n")
    def tail(x):
        size = x.shape[0] - 2
        return te.compute((te.max(size, 0) if clamped else size,), lambda i: x[i + 2])

    assert tail(np.ones(0)).shape == (0,) and tail(torch.ones(5)).shape == (3,)
    if clamped:
        assert tail(np.ones(1)).shape == (0,)
    else:
        with pytest.raises(tvmops.InvalidArgumentError, match="size -1"):
            tail(np.ones(1))
