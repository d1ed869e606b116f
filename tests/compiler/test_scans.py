"""Recurrences, and the reductions over a prefix or suffix that become scans."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, declared, normal, over
from tvm import te as plain_te

import tvmops
from tvmops import InvalidArgumentError, UnsupportedError, te
from tvmops.passes.fuse import nests
from tvmops.runtime.variant import plain_variant


def running(reducer, test=lambda k, t: k <= t):
    @tvmops.operator(x="*rows n")
    def prefixes(x):
        def element(r, t):
            return over(reducer, x.shape[1], lambda k: x[r, k], where=lambda k: test(k, t))

        return te.compute(x.shape, element)

    return prefixes


def kinds(operator):
    variant = plain_variant(operator._signature, "float32", {}, {})
    return [nest.kind for nest in nests(operator._program(variant).function)]


@pytest.mark.parametrize("reducer", [te.sum, te.prod, te.max, te.min, te.logsumexp])
@pytest.mark.parametrize(
    "test",
    [lambda k, t: k <= t, lambda k, t: k < t - 2, lambda k, t: k > t, lambda k, t: t + 1 >= k],
)
def test_a_prefix_or_suffix_is_a_scan(reducer, test):
    found = kinds(running(reducer, test))
    assert "scan" in found and "product" not in found


def test_a_range_that_ends_or_starts_at_the_index_is_a_scan():
    @tvmops.operator(x="n")
    def both(x):
        before = te.compute(x.shape, lambda t: over(te.sum, (0, t + 1), lambda k: x[k]))
        return te.compute(x.shape, lambda t: over(te.sum, (t, x.shape[0]), lambda k: before[k]))

    assert kinds(both).count("scan") == 2
    for n in 0, 1, 37:
        assert_like_torch(both, lambda x: x.cumsum(0).flip(0).cumsum(0).flip(0), normal(n))


def test_a_running_product_goes_through_zeros():
    x = np.array([[2, 0, 3, 0, 5], [0, 1, 2, 3, 4], [1.5, 2, 3, 4, 0]])
    assert_like_torch(running(te.prod), lambda x: x.cumprod(1), x)


def test_a_running_maximum_shares_its_gradient_between_ties():
    def reference(x):
        return torch.stack([x[:, : t + 1].amax(1) for t in range(x.shape[1])], 1)

    assert_like_torch(running(te.max), reference, np.array([[1.0, 1, 0, 1, 2, 2, -1]]))


def test_a_running_log_sum_exp_starts_from_minus_infinity():
    x = np.array([[-math.inf, -math.inf, 1000, -math.inf, 1000]])
    value, gradient = running(te.logsumexp).value_and_grad(
        x, upstream=np.array([[0.0, 0, 1, 1, 1]])
    )
    assert_close(value, [[-math.inf, -math.inf, 1000, 1000, 1000 + math.log(2)]])
    assert_close(gradient, [[0, 0, 2.5, 0, 0.5]])


@pytest.mark.parametrize("reducer", [te.sum, te.max])
def test_nan_reaches_only_what_comes_after_it(reducer):
    x = normal(2, 40).astype("float32")
    x[0, 21] = np.nan
    assert np.flatnonzero(np.isnan(running(reducer)(x))).tolist() == list(range(21, 40))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_running_sum_rounds_each_result_once(dtype):
    assert (running(te.sum)(np.ones(2000, dtype)) == np.arange(1.0, 2001).astype(dtype)).all()


def test_a_long_running_sum_keeps_its_digits():
    x = np.full(3_000_000, 0.1, "float32")
    assert_close(running(te.sum)(x) / np.cumsum(x, dtype="float64"), 1, 3e-7)


@tvmops.operator(x="batch time cols", decay="cols", first="batch cols")
def squashed(x, decay, first):
    def step(h, b, t, c):
        return te.tanh(decay[c] * h * h + x[b, t, c])

    return te.recurrence(x.shape, step, init=lambda b, c: first[b, c], axis=-2, reverse=True)


def test_any_step_has_the_reverse_recurrence_for_its_gradient(on_target):
    def reference(x, decay, first):
        states = [first]
        for new in x.unbind(1)[::-1]:
            states.append((decay * states[-1] ** 2 + new).tanh())
        return torch.stack(states[::-1], 1)[:, :-1]

    for batch, time, cols in (2, 9, 37), (3, 1, 2), (2, 0, 3):
        arrays = normal(batch, time, cols), normal(cols), normal(batch, cols)
        assert_like_torch(on_target(squashed), reference, *arrays)


def test_a_step_may_count_in_integers_and_its_indices_are_checked():
    @tvmops.operator(table="n", steps="int n")
    def walk(table, steps):
        at = te.recurrence(steps.shape, lambda h, t: h + steps[t], init=0, axis=0)
        return te.compute(steps.shape, lambda t: table[at[t]])

    assert walk(np.arange(4.0) * 10, [1, 2, -3, 1]).tolist() == [10, 30, 0, 10]
    with pytest.raises(InvalidArgumentError, match="table"):
        walk(np.arange(4.0), [1, 2, 1, -2])


def _with_te_scan(x):
    state = plain_te.placeholder(x.shape, x.dtype)
    first = te.compute((1, x.shape[1]), lambda t, c: x[0, c])
    return te.scan(first, te.compute(x.shape, lambda t, c: state[t - 1, c] + x[t, c]), state, [x])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_with_te_scan, "write te.recurrence"),
        (lambda x: te.recurrence(x.shape, lambda h, t, c: h, init=x, axis=0), "Give a number"),
        (lambda x: te.recurrence(x.shape, lambda h, t, c: h[c], init=0, axis=0), "no elements"),
        (lambda x: te.recurrence(x.shape, lambda h, t: h, init=0, axis=0), "function of 3 arg"),
        (lambda x: te.recurrence(x.shape, lambda h, t, c: h, init=0, axis=2), "one of its 2 axes"),
    ],
)
def test_a_mistake_says_what_to_write(body, message):
    with pytest.raises(UnsupportedError, match=message):
        declared(body, x="n m")(normal(2, 3))


def test_a_running_log_sum_exp_and_product_keep_their_digits():
    n = 2**21
    assert_close(running(te.logsumexp)(np.zeros(n, "float32"))[-1], math.log(n), 1e-7)
    x = np.full(n, 1 + 2.0**-22, "float32")
    assert_close(running(te.prod)(x)[-1], float(x[0]) ** n, 1e-7)


def test_a_prefix_along_two_axes_with_a_factor_of_its_end_is_two_scans():
    @tvmops.operator(x="n m")
    def means(x):
        k, j = (te.reduce_axis((0, size)) for size in x.shape)
        return te.compute(
            x.shape, lambda a, b: te.sum(x[k, j] / (b + 1), [k, j], where=te.all(k <= a, j <= b))
        )

    assert kinds(means).count("scan") == 2 and "product" not in kinds(means)
    assert_like_torch(means, lambda x: x.cumsum(0).cumsum(1) / torch.arange(1, 20), normal(5, 19))


@tvmops.operator(x="rows n")
def band_by_tests(x, *, width: int):
    def element(r, t):
        return over(
            te.sum, x.shape[1], lambda k: x[r, k], where=lambda k: te.all(k <= t, k > t - width)
        )

    return te.compute(x.shape, element)


@tvmops.operator(x="rows n")
def band_by_range(x, *, width: int):
    return te.compute(
        x.shape, lambda r, t: over(te.sum, (te.max(t - width + 1, 0), t + 1), lambda k: x[r, k])
    )


@pytest.mark.parametrize("operator", [band_by_tests, band_by_range])
def test_a_band_takes_only_its_own_terms(operator):
    def reference(x, width):
        return x @ torch.ones(40, 40).double().triu().tril(min(width, 99) - 1)

    for width in 0, 1, 7, 2**60:
        assert_like_torch(operator, reference, normal(3, 40), width=width)
    value, gradient = operator.value_and_grad(np.ones((1, 10**7)), width=3)  # Else it takes hours.
    assert value.sum() == gradient.sum() == 3 * 10**7 - 3


def test_a_state_may_be_an_index(on_target):
    @tvmops.operator(weights="states", moves="int states signs", text="int rows n")
    def automaton(weights, moves, text):
        state = te.recurrence(text.shape, lambda h, r, t: moves[h, text[r, t]], init=0, axis=1)
        return te.compute(text.shape, lambda r, t: weights[state[r, t]])

    text = np.arange(19 * 7).reshape(19, 7) ** 2 // 3 % 2
    found = on_target(automaton)(np.array([0.0, 10]), np.array([[0, 1], [1, 0]]), text)
    assert (found == text.cumsum(1) % 2 * 10).all()
