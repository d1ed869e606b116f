import functools
import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from tvm import te

from tvmops import InvalidArgumentError, UnsupportedError, transform
from tvmops.artifacts import cache
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu

RNG = np.random.default_rng(0)


def blend(a, b):
    return a * te.exp(b)


@pytest.mark.parametrize("target", ["cpu", "emulated cuda"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 50), (3, 50)],
        [(), ()],
        [(20000,), (1, 1)],
        [(300, 37), (37,)],
        [(0, 5), (5,)],
        [(7, 1), (1, 40)],
        [(3, 4, 5, 6), (4, 1, 1)],
        [(2, 1, 3, 9), (5, 1, 9)],
    ],
)
def test_arrays_broadcast_and_gradients_are_summed_back(shapes, target):
    arrays = [np.array(RNG.normal(size=shape)) for shape in shapes]
    a, b = (torch.tensor(array, requires_grad=True) for array in arrays)
    exact = a * b.exp()
    upstream = np.array(RNG.normal(size=exact.shape))
    operator = transform._operator(blend, 2)
    operator = operator if target == "cpu" else OnGpu(operator, Emulator())
    value, gradients = operator.value_and_grad(*arrays, wrt=("a", 1), upstream=upstream)
    expected = (exact.detach(), *torch.autograd.grad(exact, (a, b), torch.tensor(upstream)))
    for found, wanted in zip((value, *gradients), expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-12, atol=1e-12, strict=True)


def test_three_arrays_of_mixed_types_and_a_number():
    x, y = np.float16([[1, 2], [3, 4]]), np.float64([1, -1])
    value, pullback = transform.vjp(lambda a, b, c: a * b + c, x, y, 0.5, wrt=(0, 1))
    d_x, d_y = pullback(np.ones_like(x))
    assert value.dtype == d_x.dtype == np.float16 and d_y.dtype == np.float64
    assert (value == x * y + 0.5).all() and (d_x == y).all() and (d_y == [4, 6]).all()


def test_a_fresh_lambda_compiles_nothing_and_a_changed_constant_is_seen(monkeypatch):
    x = np.ones(3)
    assert [transform(lambda a: a * k, x)[0] for k in (2.0, 3.0, 2.0)] == [2, 3, 2]  # noqa: B023
    monkeypatch.delattr(cache, "compile_all")
    assert transform(lambda a: a * 3.0, x)[0] == 3


def test_a_pullback_keeps_the_function_that_it_was_made_with():
    x = np.ones(3)
    pullbacks = [transform.vjp(lambda a: a * k, x)[1] for k in (2.0, 3.0)]  # noqa: B023
    assert [pullback(x)[0] for pullback in pullbacks] == [2, 3]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (te.exp, math.e),
        (lambda a, k=4: a * k, 4),
        (functools.partial(lambda k, a: a * k, 4), 4),
        (lambda *values: values[0], 1),
        (lambda a: 0.1, 0.1),
        (lambda a: a > 0, 1),
    ],
)
def test_any_callable(fn, expected):
    np.testing.assert_allclose(transform(fn, np.ones(3)), np.full(3, expected), rtol=1e-15)


def test_nothing_of_the_arrays_size_is_allocated_but_the_results():
    x, y = np.ones((1000, 1000)), np.ones(1000)
    transform.value_and_grad(blend, x, y, wrt=(0, 1))
    tracemalloc.start()
    transform.value_and_grad(blend, x, y, wrt=(0, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * x.nbytes <= peak < 2.1 * x.nbytes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((blend, np.ones(3), np.ones(4)), InvalidArgumentError, r"a has shape \(3,\) and b has"),
        ((blend, np.ones(3)), TypeError, "there is 1 array"),
        ((blend,), TypeError, "no array"),
        ((np.ones(3), blend), TypeError, "fn is a ndarray"),
        ((te.exp, np.ones(3, complex)), InvalidArgumentError, "complex128"),
        ((lambda a: a**2, np.ones(3)), UnsupportedError, "te.power"),
        ((np.exp, np.ones(3)), UnsupportedError, "NumPy"),
        ((lambda a: [a, a], np.ones(3)), UnsupportedError, "one expression"),
    ],
)
def test_a_mistake(arguments, error, message):
    with pytest.raises(error, match=f"^transform: .*{message}"):
        transform(*arguments)


def test_it_pickles():
    assert pickle.loads(pickle.dumps(transform)) is transform
