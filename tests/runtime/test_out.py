"""`out=` on a plain call."""

import tracemalloc

import numpy as np
import pytest
from declaring import assert_close, normal
from layouts import WRITEABLE, read_only
from typed_operators import momentum, picked

import tvmops
from tvmops import InvalidArgumentError, te


@tvmops.operator(a="n", b="n")
def plus_reversed(a, b):
    return te.compute(a.shape, lambda i: a[i] + b[a.shape[0] - 1 - i])


def arrays(size=1003):
    return [normal(size, seed=seed) for seed in range(3)]


def test_results_replace_inputs(on_target):
    p, g, m = arrays()
    expected = momentum(p, g, m)
    found = on_target(momentum)(p, g, m, out=(p, m))
    assert found[0] is p and found[1] is m
    assert_close(found, expected)
    expected = momentum(p, g, m)
    assert_close(on_target(momentum)(p, g, m, out=(None, p)), expected)


def test_a_step_in_place_allocates_no_array():
    p, g, m = arrays(100_000)
    for call in (
        lambda: momentum(p, g, m, out=(p, m)),
        lambda: tvmops.scale(p, factor=2, out=p),
        lambda: tvmops.softmax(p, out=g),
        lambda: tvmops.transform(lambda a, b: (a * b, a + b), p, m, out=(m, p)),
    ):
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < p.nbytes / 4


def test_an_input_that_is_read_elsewhere_goes_through_a_temporary(on_target):
    a, b, _ = arrays()
    for first, second, out in (a, b, b), (a, b, a), (a, a, a):
        expected = first + second[::-1]
        assert_close(on_target(plus_reversed)(first, second, out=out), expected)


@pytest.mark.parametrize("layout", WRITEABLE)
def test_an_out_of_any_layout(on_target, layout):
    x, expected = layout(normal(5, 19)), tvmops.softmax(normal(5, 19))
    assert on_target(tvmops.softmax)(x, out=x) is x
    assert_close(x, expected)


def test_outs_may_lie_among_each_other(on_target):
    both, (p, g, m) = np.zeros((1003, 2)), arrays()
    on_target(momentum)(p, g, m, out=(both[:, 0], both[:, 1]))
    assert_close(both.T, momentum(p, g, m))


def test_the_losses():
    x, labels, out = normal(4, 6), [0, 1, 2, 3], np.zeros(())
    expected = tvmops.softmax_with_cross_entropy(x, labels)
    assert tvmops.softmax_with_cross_entropy(x, labels, out=out) is out and out == expected
    assert_close(tvmops.linear_cross_entropy(x, np.eye(6), labels, out=np.zeros(())), expected)


WRONG = {
    "one array": (lambda whole, free: free, "is not a tuple"),
    "too few": (lambda whole, free: (free,), "has length 1"),
    "twice": (lambda whole, free: (free, free), r"out\[1\] overlaps out\[0\]"),
    "shifted": (lambda whole, free: (free, whole[1:9]), r"out\[1\] overlaps p"),
    "reversed": (lambda whole, free: (free, whole[7::-1]), r"out\[1\] overlaps p"),
    "read-only": (lambda whole, free: (free, read_only(free)), "read-only"),
    "shape": (lambda whole, free: (free, np.zeros(9)), r"shape \(9,\), but the result"),
    "type": (lambda whole, free: (free, np.zeros(8, "f")), "float32 with shape"),
    "a list": (lambda whole, free: (free, [0.0] * 8), "must be a NumPy array"),
}


@pytest.mark.parametrize(("make", "words"), WRONG.values(), ids=WRONG)
def test_a_wrong_out_is_refused_before_anything_is_written(make, words):
    whole, free = np.ones(9), np.zeros(8)
    with pytest.raises(InvalidArgumentError, match=f"^momentum: .*{words}"):
        momentum(whole[:8], np.ones(8), np.ones(8), out=make(whole, free))
    assert (whole == 1).all() and not free.any()


def test_bad_data_leaves_the_out_untouched():
    picks, out = np.zeros(5000, int), np.zeros(5000)
    picks[-1] = 3
    with pytest.raises(InvalidArgumentError, match=r"picks\[4999\] is 3"):
        picked(np.ones((5000, 3)), picks, out=out)
    assert not out.any()
