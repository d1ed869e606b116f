import ctypes
import gc
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import tvmops
from tvmops.artifacts import bundles
from tvmops.check.emulator import Emulator
from tvmops.codegen import nvcc, toolchain
from tvmops.frontend import bundling
from tvmops.runtime.cuda import driver
from tvmops.runtime.variant import Variant


class Recorder(Emulator):
    """An emulator that remembers its launches, and has no allocator for tvmops to use."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def launch(self, kernel, blocks, threads, shared_bytes, stream, words):
        grid = (blocks, threads, shared_bytes)
        self.launches.append(SimpleNamespace(grid=grid, stream=stream, words=list(words)))
        super().launch(kernel, *grid, stream, words)

    def allocate(self, size):
        raise AssertionError("memory must come from the array library")

    def copy(self, to, source, size):
        raise AssertionError("a copy would wait for the device")

    @property
    def words(self):
        return {word for launch in self.launches for word in launch.words}


class MockDriver:
    """The controls of mock_driver.c."""

    def __init__(self, path):
        self.library, self._hooks = ctypes.CDLL(str(path)), []

    def set(self, **values):
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def fail(self, function, status):
        (ctypes.c_char * 64).in_dll(self.library, "failing").value = function.encode()
        self.set(failure=status)

    def hook(self, name, function, *types):
        self._hooks.append(ctypes.CFUNCTYPE(None, *types)(function))
        pointer = ctypes.cast(self._hooks[-1], ctypes.c_void_p)
        ctypes.c_void_p.in_dll(self.library, name).value = pointer.value

    def take_calls(self):
        """Return and forget the calls, each as its name, the current device and the details."""
        log = (ctypes.c_char * (1 << 16)).in_dll(self.library, "calls")
        lines, log.value = log.value.decode().splitlines(), b""
        return [tuple(w if w[0].isalpha() else int(w) for w in line.split()) for line in lines]


@pytest.fixture(scope="session")
def _recorder():
    return Recorder()


@pytest.fixture
def emulator(_recorder):
    _recorder.launches.clear()
    return _recorder


@pytest.fixture
def use_driver(monkeypatch):
    """Return a function that selects the library which is loaded as the driver."""

    caches = driver._library, driver.gpu  # A test may replace these.

    def forget():
        gc.collect()  # Device memory goes back to the driver that it came from.
        for cache in caches:
            cache.cache_clear()

    def use(path):
        forget()
        monkeypatch.setattr(driver, "LIBRARY", str(path))

    yield use
    forget()


@pytest.fixture(scope="session")
def _mock_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "mock.so"
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.run([*toolchain.c_compiler(), "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture
def mock_at(use_driver):
    return lambda path: use_driver(path) or MockDriver(path)


@pytest.fixture
def mock(_mock_library, mock_at, tmp_path):
    # A new path is loaded with new state.
    return mock_at(shutil.copy(_mock_library, tmp_path / "driver.so"))


@pytest.fixture
def torch_on(monkeypatch):
    """Return a function that has host tensors pass for tensors on a GPU, with a current stream."""
    torch = pytest.importorskip("torch")
    from tvmops.integrations.torch import backends, shortcuts

    def pretend(gpu, stream):
        def backend_of(operator, tensor):
            return backends.CudaTensors(gpu, tensor.device)

        current = SimpleNamespace(cuda_stream=stream)
        monkeypatch.setattr(backends, "backend_of", backend_of)
        monkeypatch.setattr(shortcuts.Shortcut, "call", lambda *_: None)  # They are for the CPU.
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
        return torch

    return pretend


@pytest.fixture(scope="session")
def needs_nvcc():
    if nvcc.find() is None:
        pytest.skip("nvcc was not found")


@pytest.fixture(scope="session")
def mixed_bundle(needs_nvcc, tmp_path_factory):
    """A bundle for this processor and for CUDA, of float32 logits' gradient with hard labels."""
    wanted = Variant((("logits", "float32"), ("labels", "int64")), (), ("logits",))
    jobs = bundling.plan([tvmops.softmax_with_cross_entropy], ["native", "cuda"], ["float32"])
    folder = tmp_path_factory.mktemp("mixed")
    bundles.build([job for job in jobs if job.variant == wanted], folder)
    return folder
