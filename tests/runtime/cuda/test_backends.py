"""PyTorch's and CuPy's arrays, with host memory in place of a GPU's and the emulator as the GPU."""

import gc
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from processes import wait_until

import tvmops
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arguments import backend_of
from tvmops.runtime.cuda import driver

torch = pytest.importorskip("torch")
op = tvmops.softmax_with_cross_entropy
STREAM = 0x7F12_3456_7890
X = np.random.default_rng(0).normal(size=(6, 37)).astype(np.float32)
Y = np.array([3, 0, 36, 7, 7, 20])


class Torch:
    def __init__(self, monkeypatch):
        self.allocated, empty = [], torch.empty

        def recording(*args, **kwargs):
            self.allocated.append(empty(*args, **kwargs))
            return self.allocated[-1]

        monkeypatch.setattr(torch, "empty", recording)
        for name in ("item", "cpu", "tolist", "__bool__", "__float__"):
            monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("this would wait"))

    def array(self, host):
        if host.dtype == ml_dtypes.bfloat16:
            return torch.tensor(host.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(host)

    def host(self, array):
        if array.dtype == torch.bfloat16:
            return array.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return array.numpy()

    def address(self, array):
        return array.data_ptr()


class Cupy:
    """As much of the cupy module as tvmops uses. Its arrays are on GPU 1, and GPU 0 is current."""

    def __init__(self):
        self.allocated, self.current, self.capturing = [], [0], False
        cupy = self

        @dataclass
        class Device:
            id: int

            def __enter__(self):
                cupy.current.append(self.id)

            def __exit__(self, *_):
                cupy.current.pop()

        class MemoryPointer:
            def __init__(self, host):
                self.ptr = host.ctypes.data if host.size else 0

        class ndarray:
            def __init__(self, host, ordinal):
                self.host, self.device = host, Device(ordinal)
                self.shape, self.dtype, self.strides = host.shape, host.dtype, host.strides
                self.data = MemoryPointer(host)

            def __getitem__(self, index):
                return ndarray(self.host[index], self.device.id)

            def __setitem__(self, index, value):
                assert cupy.current[-1] == self.device.id
                self.host[index] = value.host if isinstance(value, ndarray) else value

            def reshape(self, shape):
                return ndarray(self.host.reshape(shape), self.device.id)

            def astype(self, dtype, order):
                return cupy._new(self.host.astype(dtype, order))

        self.ndarray = ndarray
        self.cuda = SimpleNamespace(
            get_current_stream=lambda: SimpleNamespace(
                ptr=STREAM * self.current[-1], is_capturing=lambda: self.capturing
            )
        )

    def _new(self, host):
        assert self.current[-1] == 1
        self.allocated.append(self.ndarray(host, 1))
        return self.allocated[-1]

    def empty(self, shape, dtype):
        return self._new(np.empty(shape, dtype))

    def minimum(self, array, number):
        return self._new(np.minimum(array.host, number))

    def array(self, host, ordinal=1):
        return self.ndarray(host.copy(), ordinal)

    def host(self, array):
        return array.host

    def address(self, array):
        return array.data.ptr


@pytest.fixture
def cupy(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", Cupy())
    monkeypatch.setattr(driver, "gpu", {0: object(), 1: emulator}.__getitem__)
    return sys.modules["cupy"]


@pytest.fixture
def tensors(emulator, torch_on, monkeypatch):
    torch_on(emulator, STREAM)
    return Torch(monkeypatch)


@pytest.fixture(params=["tensors", "cupy"])
def lib(request):
    return request.getfixturevalue(request.param)


def expected(x=X, y=Y):
    """Return each row's loss, and the gradient of their sum."""
    p = np.exp(x.astype(np.float64))
    p /= p.sum(-1, keepdims=True)
    return -np.log(p[np.arange(len(y)), y]), p - np.eye(x.shape[-1])[y]


def assert_close(lib, found, wanted, rtol=1e-4):
    np.testing.assert_allclose(lib.host(found).astype(np.float64), wanted, rtol, 1e-7)


def assert_mean(lib, results, x=X, rtol=1e-4):
    losses, gradient = expected(x)
    assert_close(lib, results[0], losses.mean())
    assert_close(lib, results[1], gradient / len(Y), rtol)


def large(lib):
    return [array for array in lib.allocated if tuple(array.shape) == X.shape]


def test_arrays_pass_uncopied_on_the_callers_stream_and_allocator(lib, emulator):
    x, y = lib.array(X), lib.array(Y)
    value, gradient = op.value_and_grad(x, y)
    assert_mean(lib, (value, gradient))
    assert {lib.address(array) for array in (x, y, *lib.allocated)} <= emulator.words
    assert {launch.stream for launch in emulator.launches} == {STREAM}
    assert list(map(id, large(lib))) == [id(gradient)]
    assert id(value) in map(id, lib.allocated)
    assert tuple(value.shape) == ()
    assert any(lib.host(array).dtype == np.uint8 for array in lib.allocated)  # The workspace.


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_a_misaligned_view_is_not_copied(lib, emulator, offset):
    x = lib.array(np.pad(X.ravel(), (offset, 0)))[offset:].reshape(X.shape)
    assert lib.address(x) % 16
    assert_mean(lib, op.value_and_grad(x, lib.array(Y)))
    assert lib.address(x) in emulator.words


def test_strided_inputs_are_copied_once(lib):
    x, y = lib.array(X.repeat(2, 1))[:, ::2], lib.array(Y.repeat(2))[::2]
    assert_mean(lib, op.value_and_grad(x, y))
    assert len(large(lib)) == 2
    np.testing.assert_array_equal(lib.host(x), X)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.uint64])
def test_labels_of_other_types(lib, dtype):
    assert_mean(lib, op.value_and_grad(lib.array(X), lib.array(Y.astype(dtype))))


@pytest.mark.parametrize("bad", [np.uint64(2**64 - 100), np.int64(37), np.int64(-(2**62))])
def test_a_bad_label_gives_nan_in_its_row_alone(lib, bad):
    y = Y.astype(bad.dtype)
    y[0] = bad
    losses = op(lib.array(X), lib.array(y), reduction="none")
    assert_close(lib, losses, [np.nan, *expected()[0][1:]])


def test_bfloat16(lib):
    x = X.astype(ml_dtypes.bfloat16)
    results = op.value_and_grad(lib.array(x), lib.array(Y))
    assert [lib.host(array).dtype for array in results] == [np.float32, x.dtype]
    assert_mean(lib, results, x, rtol=2**-8)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(0, 37), (0, 0), (2, 0)])
def test_empty_inputs_do_as_on_the_host(lib, shape, reduction):
    x, y = np.zeros(shape, np.float32), np.full(shape[0], -100)
    value, gradient = op.value_and_grad(lib.array(x), lib.array(y), reduction=reduction)
    wanted = op.value_and_grad(x, y, reduction=reduction)[0]
    np.testing.assert_array_equal(lib.host(value), wanted, strict=True)
    assert tuple(gradient.shape) == shape


def test_a_label_is_never_looked_up_in_an_empty_array(lib):
    x = lib.array(np.zeros((6, 0), np.float32))
    assert lib.address(x) == 0
    assert np.isnan(lib.host(op.value_and_grad(x, lib.array(Y))[0]))


@pytest.mark.parametrize(
    "upstream", [2, -0.5, np.float32(3), np.array(1.5), np.arange(6.0), np.arange(6, dtype="f4")]
)
def test_upstream(lib, upstream):
    given = lib.array(upstream) if isinstance(upstream, np.ndarray) else upstream
    _, gradient = op.value_and_grad(lib.array(X), lib.array(Y), reduction="none", upstream=given)
    assert_close(lib, gradient, expected()[1] * np.reshape(upstream, (-1, 1)))


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_upstream_beyond_float32_is_infinite(lib):
    _, gradient = op.value_and_grad(lib.array(X), lib.array(Y), upstream=1e300)
    assert not np.isfinite(lib.host(gradient)).any()


def test_vjp(lib):
    value, pullback = op.vjp(lib.array(X), lib.array(Y))
    assert not large(lib)
    assert_mean(lib, (value, pullback()))
    assert_close(lib, pullback(lib.array(np.array(6.0))), expected()[1])


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("in_place", [False, True])
def test_out(lib, in_place, step):
    out = lib.array(X.repeat(step, 1))[:, ::step]
    results = op.value_and_grad(out if in_place else lib.array(X), lib.array(Y), out=out)
    assert results[1] is out
    assert_mean(lib, results)
    assert len(large(lib)) == step - 1


def test_a_wrong_out_is_refused_before_any_launch(lib, emulator):
    both, y = lib.array(np.zeros((7, 37), np.float32)), lib.array(Y)
    for out, text in [
        (both[1:], "out overlaps logits"),
        (both, "out is float32 with shape"),
        (X.copy(), "out is a ndarray, but must be a (PyTorch|CuPy)"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            op.value_and_grad(both[:6], y, out=out)
    assert not emulator.launches


def test_host_arrays_do_not_mix_in(lib):
    x, y = lib.array(X), lib.array(Y)
    for args in [(x, Y), (X, y), (x, Y.tolist())]:
        with pytest.raises(InvalidArgumentError, match=f"{op.__name__}: labels.*host.*Move all"):
            op(*args)
    with pytest.raises(InvalidArgumentError, match="upstream is in the host's memory"):
        op.value_and_grad(x, y, upstream=np.array(1.0))


def test_devices_and_libraries_do_not_mix(tensors, cupy):
    for x, y, text in [
        (cupy.array(X), cupy.array(Y, 0), "CuPy array on GPU 0.*CuPy array on GPU 1"),
        (tensors.array(X), cupy.array(Y), "CuPy array on GPU 1.*PyTorch tensor"),
        (tensors.array(X), tensors.array(Y).to("meta"), "on meta.*on cpu"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            op(x, y)


def test_a_cuda_tensor_finds_its_own_device_and_stream(mock, monkeypatch):
    class OnSecondGpu(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 1)

    streams = {OnSecondGpu.device: SimpleNamespace(cuda_stream=STREAM)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    backend = backend_of("op", torch.zeros(1).as_subclass(OnSecondGpu))
    assert (backend.gpu.name, backend.stream()) == ("Mock GPU 1", STREAM)
    assert backend_of("op", torch.zeros(1)).gpu is None


def test_a_graph_owns_all_the_memory_of_a_call_captured_on_a_cupy_stream(mock, cupy):
    """Here that is the workspace, converted inputs, an upstream, and results that are dropped."""

    def call(capturing):
        cupy.capturing = capturing
        x, y = cupy.array(X.repeat(2, 1))[:, ::2], cupy.array(Y.astype(np.uint64))
        assert_mean(cupy, op.value_and_grad(x, y, upstream=1.0))
        memory = [weakref.ref(array.data) for array in cupy.allocated]
        cupy.allocated.clear()
        gc.collect()
        return memory

    assert not any(alive() for alive in call(capturing=False))
    mock.library.cuCtxPushCurrent_v2(101)  # The emulator, which is the GPU here, has no context.
    for number in 1, 2:
        mock.set(capture_id=number)
        memory = call(capturing=True) + call(capturing=True)
        assert len(memory) >= 12 and all(alive() for alive in memory)
        calls = mock.take_calls()
        assert ("cuStreamGetCaptureInfo_v2", 1, STREAM) in calls
        assert calls.count(("cuGraphRetainUserObject", 1)) == 1
        mock.library.destroy_graph()
        wait_until(lambda memory=memory: not any(alive() for alive in memory))


def test_another_librarys_device_array_is_refused():
    interface = {"shape": X.shape, "typestr": "<f4", "data": (STREAM, False), "version": 3}
    with pytest.raises(InvalidArgumentError, match="logits"):
        op(SimpleNamespace(__cuda_array_interface__=interface), Y)


def test_requires_grad(tensors):
    x, y = tensors.array(X).requires_grad_(), tensors.array(Y)
    (loss := op(x, y)).backward()
    assert_mean(tensors, (value := loss.detach(), x.grad))
    upstream = torch.ones((), dtype=torch.float64, requires_grad=True)
    gradient = op.value_and_grad(x, y, upstream=upstream)[1]
    assert not gradient.requires_grad
    assert_mean(tensors, (value, gradient))


def test_autograd_notices_an_overwritten_tensor(tensors):
    x = tensors.array(X).requires_grad_().exp()
    op.value_and_grad(x, tensors.array(Y), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_in_place_in_inference_mode(tensors):
    with torch.inference_mode():
        x = tensors.array(X)
        assert_mean(tensors, op.value_and_grad(x, tensors.array(Y), out=x))


def test_tensors_that_cannot_be_read(tensors):
    x, y = tensors.array(X), tensors.array(Y)
    for bad, text in [(x.to_sparse(), "sparse"), (x.to(torch.float8_e5m2), "float8_e5m2")]:
        with pytest.raises(InvalidArgumentError, match=f"logits.*{text}"):
            op(bad, y)


def test_an_out_that_overlaps_itself_is_refused(tensors, cupy, emulator):
    memory = np.zeros(X.size, np.float32)
    windows = np.lib.stride_tricks.as_strided(memory, X.shape, (4, 4))
    for lib, out in (
        (tensors, tensors.array(memory).as_strided(X.shape, (1, 1))),
        (cupy, cupy.ndarray(windows, 1)),
    ):
        with pytest.raises(InvalidArgumentError, match="separate memory for each element"):
            op.value_and_grad(lib.array(X), lib.array(Y), out=out)
    assert not emulator.launches
