"""Real GPUs, through the CUDA driver's C interface and each device's primary context."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tvmops.runtime.cuda.gpu import Code, GpuError

LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY, _PTX_TOO_NEW = 2, 222
_MAJOR, _MINOR, _SHARED_PER_BLOCK = 75, 76, 97  # Attributes of a device.
_STATIC_SHARED, _DYNAMIC_SHARED = 1, 8  # Attributes of a kernel.
_RELAXED_CAPTURE = 2
_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1  # Flags for a user object.

_PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamGetCaptureInfo_v2": [
        c_void_p,
        POINTER(c_int),
        POINTER(c_uint64),
        POINTER(c_void_p),
        c_void_p,
        c_void_p,
    ],
    "cuUserObjectCreate": [POINTER(c_void_p), c_void_p, c_void_p, c_uint, c_uint],
    "cuGraphRetainUserObject": [c_void_p, c_void_p, c_uint, c_uint],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpy": [c_uint64, c_uint64, c_size_t],
    "cuStreamSynchronize": [c_void_p],
    "cuMemsetD32_v2": [c_uint64, c_uint, c_size_t],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
}


class _Refused(GpuError):
    """A call of the driver failed with this status."""

    def __init__(self, status: int) -> None:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        super().__init__(f"the driver reports: {(text.value or b'error %d' % status).decode()}")
        self.status = status


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, types in _PROTOTYPES.items():
            getattr(library, name).argtypes = types
    except OSError:
        raise GpuError(f"NVIDIA's driver ({LIBRARY}) is not installed") from None
    except AttributeError:
        raise GpuError(f"NVIDIA's driver ({LIBRARY}) is too old") from None
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise failure(status)


def failure(status: int) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError("tvmops: the GPU is out of memory.")
    return _Refused(status)


def launch_function() -> c_void_p:
    return ctypes.cast(_library().cuLaunchKernel, c_void_p)


def _get(kind: Any, name: str, *args: Any) -> Any:
    result = kind()
    _call(name, byref(result), *args)
    return result.value


@contextlib.contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow one-time setup while a graph is being captured, which it need not be part of."""
    mode = c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def count() -> int:
    """Return the number of GPUs, or raise GpuError with the reason why there are none."""
    _call("cuInit", 0)
    return _get(c_int, "cuDeviceGetCount")


def version() -> str:
    """Return the latest CUDA that the driver supports, such as 12.8."""
    number = _get(c_int, "cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def capture_of(stream: int) -> tuple[int, int | None]:
    """Return the number, unique in the process, and the graph of a stream's capture."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    _call("cuStreamGetCaptureInfo_v2", stream, *map(byref, (status, number, graph)), None, None)
    return number.value, graph.value


def call_after_graph(graph: int | None, function: Any, argument: Any) -> None:
    """Have a C function called once a graph and its executables are gone, and have finished."""
    owned = _get(c_void_p, "cuUserObjectCreate", argument, function, 1, _NO_DESTRUCTOR_SYNC)
    _call("cuGraphRetainUserObject", graph, owned, 1, _MOVE_REFERENCE)


@functools.cache
def gpu(ordinal: int) -> "RealGpu":
    if ordinal >= count():
        raise GpuError(f"the driver lists {count()} GPUs")
    return RealGpu(ordinal)


def parameter_pointers(words: Sequence[float]) -> Any:
    """Return parameters as cuLaunchKernel takes them: pointers, here followed by the values."""
    size = len(words)
    block = (c_uint64 * (2 * size))()
    values = ctypes.addressof(block) + 8 * size
    formats = "".join(["d" if type(word) is float else "q" for word in words])
    struct.pack_into(f"{size}Q{formats}", block, 0, *range(values, values + 8 * size, 8), *words)
    return block


class RealGpu:
    """A device, in the context that PyTorch and CuPy also use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._device = ordinal, _get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode()
        self.target = f"cuda:sm_{self._attribute(_MAJOR)}{self._attribute(_MINOR)}"
        self.shared_limit = self._attribute(_SHARED_PER_BLOCK)

    def _attribute(self, number: int) -> int:
        return _get(c_int, "cuDeviceGetAttribute", number, self._device)

    @functools.cached_property
    def _context(self) -> int:
        return _get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _get(c_void_p, "cuCtxPopCurrent_v2")

    @_outside_capture()
    def load(self, code: Code) -> dict[str, Any]:
        try:
            module = _get(c_void_p, "cuModuleLoadData", code.binary)
            kernels = {
                name: _get(c_void_p, "cuModuleGetFunction", module, name.encode())
                for name in code.names
            }
        except _Refused as error:
            raise GpuError(f"{error}. {self._remedy(error.status)}") from None
        for kernel in kernels.values():
            room = self.shared_limit - self.static_shared(kernel)
            _call("cuFuncSetAttribute", kernel, _DYNAMIC_SHARED, room)
        return kernels

    def static_shared(self, kernel: Any) -> int:
        return _get(c_int, "cuFuncGetAttribute", _STATIC_SHARED, kernel)

    def _remedy(self, status: int) -> str:
        """PTX needs a driver as new as its nvcc. Machine code needs only the same major version."""
        if status == _PTX_TOO_NEW:
            return (
                "The bundle has only PTX for this chip, from an nvcc later than the driver's CUDA "
                f"{version()}. Upgrade the driver, or build it with `--target {self.target}`"
            )
        return (
            f"The driver is for CUDA {version()}. If the nvcc had a later major version, upgrade "
            "the driver, or use an earlier nvcc after `tvmops cache clear`"
        )

    def launch(
        self,
        kernel: Any,
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        words: Sequence[float],
    ) -> None:
        grid = (blocks, 1, 1, threads, 1, 1)
        _call(
            "cuLaunchKernel", kernel, *grid, shared_bytes, stream, parameter_pointers(words), None
        )

    def allocate(self, size: int) -> tuple[int, object]:
        with self.active():
            address = _get(c_uint64, "cuMemAlloc_v2", max(size, 1))
        owner = _Owner()
        weakref.finalize(owner, self._free, address).atexit = False
        return address, owner

    def _free(self, address: int) -> None:
        # After a kernel's fault every call fails, and the first has already reported it.
        with contextlib.suppress(GpuError), self.active():
            _call("cuStreamSynchronize", None)
            _call("cuMemFree_v2", address)

    def copy(self, to: int, source: int, size: int) -> None:
        with self.active():
            _call("cuMemcpy", to, source, size)
            _call("cuStreamSynchronize", None)

    def clear(self, address: int, size: int) -> None:
        """Queue the zeroing of memory on the default stream. This and the rest need `active`."""
        _call("cuMemsetD32_v2", address, 0, size // 4)

    def event(self) -> int:
        """Return a new event, which lasts as long as the process."""
        return _get(c_void_p, "cuEventCreate", 0)

    def record(self, event: int) -> None:
        _call("cuEventRecord", event, None)

    def seconds_between(self, start: int, end: int) -> float:
        """Wait for the default stream, and return the time between two of its events."""
        _call("cuStreamSynchronize", None)
        return _get(c_float, "cuEventElapsedTime", start, end) / 1000


class _Owner:
    """Lives as long as a piece of device memory is needed."""
