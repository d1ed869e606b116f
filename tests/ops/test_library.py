"""The edges of the operators other than softmax cross-entropy, on the CPU and under emulation."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tvmops
from tvmops import InvalidArgumentError
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu

INF, NAN = np.inf, np.nan
GPU = Emulator()


@pytest.fixture(params=["cpu", "emulated cuda"])
def on(request):
    return (lambda op: op) if request.param == "cpu" else (lambda op: OnGpu(op, GPU))


def floats(*values):
    return np.array(values, np.float32)


def test_clip(on):
    x = floats(-INF, -2, -1, 0, 1, 2, INF, NAN)
    y, d_x = on(tvmops.clip).value_and_grad(x, low=-1, high=1, upstream=np.full_like(x, INF))
    assert_array_equal(y, floats(-1, -1, -1, 0, 1, 1, 1, NAN), strict=True)
    assert_array_equal(d_x, [0, 0, INF, INF, INF, 0, 0, 0])


def test_prelu_at_its_kink(on):
    x = floats(-2, 0, 3, INF)
    y, (d_x, d_alpha) = on(tvmops.prelu).value_and_grad(x, floats(0.5), wrt=("x", "alpha"))
    assert_array_equal(y, [-1, 0, 3, INF])
    assert_array_equal(d_x, [0.5, 0.5, 1, 1])
    assert_array_equal(d_alpha, floats(-2), strict=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_masks_keeps_precision_and_confines_nan(on, name):
    x = floats([0, 1, -INF], [2**24, 2**24 + 2, 0], [NAN, 0, 0], [INF, 0, 0], [-INF] * 3)
    upstream = np.broadcast_to(floats(1, -2, 0), x.shape).copy()
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    exact = getattr(torch, name)(given, -1)
    exact.backward(torch.tensor(upstream))
    y, d_x = on(getattr(tvmops, name)).value_and_grad(x, upstream=upstream)
    assert_allclose(y[:2], exact.detach()[:2], rtol=2e-6)
    assert_allclose(d_x[:2], given.grad[:2], rtol=2e-6)
    assert np.isnan(y[2:]).all() and np.isnan(d_x[2:]).all()


@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 1)])
def test_the_shapes_of_a_prior(on, shape):
    prior = floats(0.5, 0.25, 0.25).reshape(shape)
    y, (d_label, d_prior) = on(tvmops.label_smooth).value_and_grad(
        np.eye(2, 3, dtype=np.float32), prior, epsilon=0.5, wrt=(0, 1)
    )
    assert_array_equal(y, [[0.75, 0.125, 0.125], [0.25, 0.625, 0.125]])
    assert (d_label == 0.5).all()
    assert_array_equal(d_prior, np.ones_like(prior), strict=True)


def test_no_classes_to_smooth(on):
    assert on(tvmops.label_smooth)(np.ones((2, 0), np.float32)).shape == (2, 0)


@pytest.mark.parametrize("labels", [np.array([0]), floats([1, 0])], ids=["hard", "soft"])
def test_the_floor(on, labels):
    loss, d_probs = on(tvmops.cross_entropy_from_probs).value_and_grad(floats([0, 1]), labels)
    assert_allclose(loss, 46.051702, rtol=1e-6)
    assert_allclose(d_probs, [[-1e20, 0]], rtol=1e-6)


def test_only_probabilities_that_are_read_are_checked(on):
    probs = floats([0.5, 7], [-3, 9], [1.01, NAN])
    rows = on(tvmops.cross_entropy_from_probs)(probs, np.array([0, -100, 0]), reduction="none")
    assert_allclose(rows, [np.log(2), 0, -np.log(1.01)], rtol=1e-5)


@pytest.mark.parametrize("soft", [False, True])
def test_logits_in_place_of_probabilities(soft):
    probs = np.full((2, 3, 4), 0.25, np.float32)
    probs[1, 2, 3] = -1.5
    labels = np.ones_like(probs) if soft else np.full((2, 4), 2)
    before = probs.copy()
    with pytest.raises(InvalidArgumentError, match=r"probs\[1, 2, 3\] is -1.5.*softmax_with_cross"):
        tvmops.cross_entropy_from_probs.value_and_grad(probs, labels, axis=1, out=probs)
    assert_array_equal(probs, before)

    rows, d_probs = OnGpu(tvmops.cross_entropy_from_probs, GPU).value_and_grad(
        probs, labels, axis=1, reduction="none"
    )
    bad = np.arange(8).reshape(2, 4) == 7
    assert_array_equal(np.isnan(rows), bad)
    assert_array_equal(np.isnan(d_probs), np.broadcast_to(bad[:, None], probs.shape))


@pytest.mark.parametrize("shape", [(40, 5), (3, 1003), (2, 70001)])
@pytest.mark.parametrize("soft", [False, True])
def test_the_gradient_may_overwrite_the_probabilities(shape, soft):
    rng = np.random.default_rng(0)
    probs = rng.random(shape, np.float32)
    labels = rng.random(shape, np.float32) if soft else rng.integers(shape[1], size=shape[0])
    loss, d_probs = tvmops.cross_entropy_from_probs.value_and_grad(probs, labels)
    assert tvmops.cross_entropy_from_probs.value_and_grad(probs, labels, out=probs)[0] == loss
    assert_array_equal(probs, d_probs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tvmops.clip(x, low=2, high=1), r"clip: low is 2.0, but must be at most high"),
        (lambda x: tvmops.clip(x, low=NAN, high=1), "clip: low is nan"),
        (lambda x: tvmops.clip(x, low=0), "clip: high is missing"),
        (lambda x: tvmops.scale(x.astype(int), factor=2), "scale: x is int64"),
        (lambda x: tvmops.prelu(x, x[:, 0]), "prelu: .* do not broadcast"),
        (lambda x: tvmops.softmax(x, axis=2), "softmax: axis is 2"),
        (lambda x: tvmops.label_smooth(x, epsilon=1.5), "label_smooth: .* from 0 to 1"),
        (lambda x: tvmops.label_smooth(x, x[:, 0]), "classes = 2, but label has classes = 3"),
        (lambda x: tvmops.cross_entropy_from_probs(x, [0, 3]), r"labels\[1\] is 3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(np.ones((2, 3), np.float32))
