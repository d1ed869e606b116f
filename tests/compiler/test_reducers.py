"""Products, indices of extremes, log-sum-exp, reducers of tuples, and extents that vary."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, declared, normal, of_rows, over
from tvm import tirx

import tvmops
from tvmops import UnsupportedError, te
from tvmops.errors import NoGradientError


def along_rows(reducer):
    return declared(lambda x: of_rows(reducer, x), x="rows n")


def test_a_product_is_right_at_zeros(on_target):
    x = np.array([[2, 3, 4, 5], [2, 0, 4, 5], [0, 3, 0, 5.0]])
    for array in x, x[:, :0], 1 + normal(2, 150) / 9:
        assert_like_torch(on_target(along_rows(te.prod)), lambda x: x.prod(1), array)


def test_an_index_is_that_of_the_first_extreme_or_nan(on_target):
    both = declared(lambda x: (of_rows(te.argmax, x), of_rows(te.argmin, x)), x="rows n")
    for n in 5, 300:
        x = np.round(normal(40, n)).astype("float32")
        x[1], x[2], x[3, 2:4] = -np.inf, np.inf, np.nan
        assert_close(on_target(both)(x), (x.argmax(1), x.argmin(1)), 0)
    assert on_target(both)(x[:2, :0])[0].tolist() == [-1, -1]


def test_log_sum_exp_does_not_overflow():
    operator = along_rows(te.logsumexp)
    assert_like_torch(operator, lambda x: x.logsumexp(1), normal(3, 40) * 1000)
    x = np.array([[-math.inf, -math.inf], [math.inf, 1], [-math.inf, 1]])
    value, gradient = operator.value_and_grad(x, upstream=np.array([0.0, 0, 1]))
    assert value.tolist() == [-math.inf, math.inf, 1]
    assert gradient.tolist() == [[0, 0], [0, 0], [0, 1]]


def _welford(a, b):
    count = a[0] + b[0]
    gap = b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


def test_a_reducer_of_tuples_has_a_gradient(on_target):
    moments = te.comm_reducer(_welford, lambda *types: tuple(te.const(0, t) for t in types))

    @tvmops.operator(x="rows n")
    def mean_and_spread(x):
        k, (one, zero) = te.reduce_axis((0, x.shape[1])), (te.const(n, x.dtype) for n in (1, 0))
        return tuple(te.compute(x.shape[:1], lambda r: moments((one, x[r, k], zero), k))[1:])

    def reference(x):
        return x.mean(1), x.var(1, correction=0) * x.shape[1]

    assert_like_torch(on_target(mean_and_spread), reference, normal(19, 23))


def test_a_reducer_starts_from_its_own_identity():
    from_one = te.comm_reducer(lambda a, b: a + b, lambda dtype: te.const(1, dtype))
    assert_like_torch(along_rows(from_one), lambda x: x.sum(1) + 1, normal(3, 40))


def test_a_reducer_with_no_derivative_says_so():
    creep = te.comm_reducer(lambda a, b: tirx.nextafter(a, b), lambda dtype: te.const(0, dtype))
    with pytest.raises(NoGradientError, match="nextafter"):
        along_rows(creep).value_and_grad(normal(2, 3))


def test_an_extent_may_depend_on_the_data_if_it_has_a_bound():
    def first(x, counts, most):
        return te.compute(
            x.shape[:1], lambda r: over(te.sum, most(counts[r], x.shape[1]), lambda k: x[r, k])
        )

    declare = partial(declared, x="rows n", counts="int rows")
    arrays = normal(4, 6), np.array([0, 3, 9, -1])
    assert_like_torch(
        declare(lambda x, counts: first(x, counts, te.min)),
        lambda x, counts: (x * (torch.arange(6) < counts[:, None])).sum(1),
        *arrays,
    )
    with pytest.raises(UnsupportedError, match=r"te\.min\(extent, size\)"):
        declare(lambda x, counts: first(x, counts, lambda count, n: count))(*arrays)


def test_a_reduction_may_start_from_a_number():
    first = partial(te.sum, init=0.1), partial(te.prod, init=2.0)
    both = declared(lambda x: tuple(of_rows(reducer, x) for reducer in first), x="rows n")
    assert_like_torch(both, lambda x: (x.sum(1) + 0.1, x.prod(1) * 2), normal(3, 5))


def test_an_index_of_an_extreme_picks_from_another_array():
    @tvmops.operator(x="b n c", y="b n c")
    def picked(x, y):
        shape = x.shape[0], x.shape[2]
        at = te.compute(shape, lambda b, c: over(te.argmax, x.shape[1], lambda k: x[b, k, c]))
        return te.compute(shape, lambda b, c: y[b, te.max(at[b, c], 0), c])

    x, y = normal(2, 5, 37), normal(2, 5, 37, seed=1)
    assert (picked(x, y) == np.take_along_axis(y, x.argmax(1)[:, None], 1)[:, 0]).all()
