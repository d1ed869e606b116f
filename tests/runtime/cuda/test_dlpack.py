"""Calls on arrays that speak only DLPack, on the CPU and on a mock GPU."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.runtime import arguments
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.backends import DeviceArray

op = tvmops.softmax_with_cross_entropy
X, Y = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32), np.arange(5)


class Lent:
    def __init__(self, array, device=None):
        self.array, self.device, self.streams = array, device, []

    def __dlpack__(self, **how):
        self.streams.append(how.get("stream"))
        return self.array.__dlpack__(**how)

    def __dlpack_device__(self):
        return self.device or self.array.__dlpack_device__()


class Old(Lent):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("lend", [Lent, Old, tvm_ffi.from_dlpack, tvm.runtime.tensor])
def test_on_the_cpu(lend):
    expected, out = op.value_and_grad(X, Y), lend(np.zeros_like(X))
    np.testing.assert_equal(op.value_and_grad(lend(X), lend(Y)), expected)
    assert op.value_and_grad(X, lend(Y), out=out)[1] is out
    np.testing.assert_array_equal(np.from_dlpack(out), expected[1])
    assert tvmops.softmax(lend(X), out=out) is out
    np.testing.assert_array_equal(np.from_dlpack(out), tvmops.softmax(X))


def test_views_bfloat16_and_empty_arrays():
    halves = torch.tensor(X).bfloat16()[1::2, 2:]
    expected = tvmops.softmax(X.astype(ml_dtypes.bfloat16)[1::2, 2:])
    np.testing.assert_array_equal(tvmops.softmax(Lent(halves)), expected, strict=True)
    np.testing.assert_array_equal(tvmops.softmax(Lent(X.T[::-1])), tvmops.softmax(X.T[::-1]))
    assert tvmops.softmax(Lent(torch.zeros(0, 3))).shape == (0, 3)


def test_a_pullback_keeps_the_array_and_then_lets_go():
    alive = weakref.ref(x := X.copy())
    _, pullback = op.vjp(Lent(x), Y)
    del x
    assert alive() is not None
    np.testing.assert_array_equal(pullback(), op.value_and_grad(X, Y)[1])
    del pullback
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": Lent(X, (8, 0))}, "x is on a device of DLPack's type 8"),
        ({"x": Lent(X.astype(np.complex64))}, "x has a type that no kernel reads"),
        ({"x": Lent(torch.ones(2, requires_grad=True))}, "x cannot be read through DLPack"),
        ({"x": X, "out": Lent(np.broadcast_to(X + 1, X.shape))}, "out is read-only"),
    ],
)
def test_what_cannot_be_used_is_named(arrays, message):
    with pytest.raises(tvmops.InvalidArgumentError, match=message):
        tvmops.softmax(**arrays)


def test_on_a_gpu(monkeypatch):
    gpu = Emulator()
    monkeypatch.setattr(arguments, "find_gpu", lambda operator, ordinal: gpu)
    x, y, out = (Lent(DeviceArray.upload(gpu, array)) for array in (X, Y, X))
    loss, gradient = op.value_and_grad(x, y)
    np.testing.assert_allclose(gradient.download(), op.value_and_grad(X, Y)[1], atol=1e-7)
    assert x.streams == y.streams == [1]
    assert op.value_and_grad(x, y, upstream=Lent(loss), out=out)[1] is out
    np.testing.assert_allclose(
        out.array.download(), gradient.download() * loss.download(), atol=1e-6
    )
    with pytest.raises(tvmops.InvalidArgumentError, match="labels is in the host's memory"):
        op(x, Y)


def test_a_gpus_result_is_ready_and_lives_as_long_as_its_borrower(mock, mixed_bundle):
    x, y = (Lent(DeviceArray.upload(driver.gpu(1), array)) for array in (X, Y))
    _, gradient = tvmops.load(mixed_bundle).softmax_with_cross_entropy.value_and_grad(x, y)
    names = [name for name, *_ in mock.take_calls()]
    assert names[::-1].index("cuStreamSynchronize") < names[::-1].index("cuLaunchKernel")
    taken, address = tvm_ffi.from_dlpack(gradient), gradient.address
    del gradient
    assert (str(taken.device), str(taken.dtype), taken.data_ptr()) == ("cuda:1", "float32", address)
    assert not mock.take_calls()
    del taken
    assert ("cuMemFree_v2", 1) in mock.take_calls()


def test_check_grad():
    assert tvmops.check_grad(op, (Lent(X), Lent(Y))) == tvmops.check_grad(op, (X, Y))
