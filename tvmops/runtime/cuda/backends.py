"""Arrays on a GPU: what all libraries share, and plain ones for any other library."""

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.errors import UnavailableError
from tvmops.runtime import dlpack
from tvmops.runtime.arrays import address, dense_copy
from tvmops.runtime.backend import ArrayBackend, Geometry, Shape
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import Gpu, GpuError

_BYTE = np.dtype(np.uint8)


def find_gpu(subject: str, ordinal: int = 0) -> Gpu:
    try:
        return driver.gpu(ordinal)
    except GpuError:
        raise UnavailableError(
            f"{subject}: the CUDA kernel needs a GPU, but none was found. Run `tvmops info` "
            "to see why."
        ) from None


@dataclass(frozen=True)
class CudaBackend(ArrayBackend):
    gpu: Gpu

    def stream(self) -> int:
        """Return the handle of the caller's current stream."""
        raise NotImplementedError

    def workspace(self, size: int) -> Any:
        return self.empty((size,), _BYTE)


@contextlib.contextmanager
def reported(gpu: Gpu) -> Iterator[None]:
    """A kernel's fault shows only at a later call, such as the copy of its result."""
    try:
        yield
    except GpuError as error:
        raise UnavailableError(f"{gpu.name}: its memory cannot be used: {error}.") from None


class DeviceArray:
    """An array on a GPU, which any library can take through DLPack. A new one is dense."""

    writeable = True

    def __init__(self, gpu: Gpu, shape: Shape, dtype: np.dtype) -> None:
        self.gpu, self.shape, self.dtype = gpu, shape, dtype
        self.strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        self.nbytes = math.prod(shape) * dtype.itemsize
        with reported(gpu):
            self.address, self._owner = gpu.allocate(self.nbytes)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.address, self.shape, self.dtype, self.strides, self.writeable)

    def __repr__(self) -> str:
        return f"<tvmops {self.dtype} array of shape {self.shape} on {self.gpu.name}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.gpu.ordinal

    def __dlpack__(self, *, dl_device: Any = None, copy: bool | None = None, **_: Any) -> Any:
        """No stream need wait: the call that wrote this has ended on the device."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("tvmops: this array is lent only where it is, with no copy.")
        return dlpack.lend(self.geometry, self, self.__dlpack_device__())

    @staticmethod
    def borrowed(gpu: Gpu, where: Geometry, owner: object) -> "DeviceArray":
        array = DeviceArray.__new__(DeviceArray)
        array.gpu, array._owner = gpu, owner
        array.address, array.writeable = where.address, where.writeable
        return array.view(0, where)

    def view(self, offset: int, like: Geometry) -> "DeviceArray":
        """Return an array in this one's memory, which starts `offset` bytes on."""
        view = copy.copy(self)
        view.address, view.shape, view.dtype = self.address + offset, like.shape, like.dtype
        view.strides, view.nbytes = like.strides, math.prod(like.shape) * like.dtype.itemsize
        return view

    @staticmethod
    def upload(gpu: Gpu, host: np.ndarray) -> "DeviceArray":
        host = np.asarray(host, order="C")
        array = DeviceArray(gpu, host.shape, host.dtype)
        with reported(gpu):
            gpu.copy(array.address, address(host), array.nbytes)
        return array

    def download(self) -> np.ndarray:
        return self._span()[1]

    def assign(self, values: np.ndarray) -> None:
        span, elements = self._span()
        elements[...] = values
        with reported(self.gpu):
            self.gpu.copy(self.geometry.bounds[0], address(span), span.nbytes)

    def _span(self) -> tuple[np.ndarray, np.ndarray]:
        """Copy the bytes from the first element to the last. Return them, and the elements."""
        low, high = self.geometry.bounds
        span = np.empty(high - low, _BYTE)
        with reported(self.gpu):
            self.gpu.copy(address(span), low, span.nbytes)
        if not span.size:
            return span, np.empty(self.shape, self.dtype)
        return span, np.ndarray(self.shape, self.dtype, span, self.address - low, self.strides)


@dataclass(frozen=True)
class PlainBackend(CudaBackend):
    """A call runs on the default stream, and waits for that when it frees its workspace."""

    def accept(self, operator: str, name: str, array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return array
        lent = dlpack.borrow(operator, name, array, stream=dlpack.DEFAULT_STREAM)
        return DeviceArray.borrowed(self.gpu, *lent)

    def __str__(self) -> str:
        return f"an array on {self.gpu.name}"

    def geometry(self, array: Any) -> Geometry:
        return array.geometry

    def address(self, array: Any) -> int:
        return 0 if array is None else array.address

    def copy(self, array: Any, dtype: np.dtype) -> Any:
        return DeviceArray.upload(self.gpu, dense_copy(array.download(), dtype))

    def deliver(self, out: Any, written: Any) -> None:
        if written is not out:
            out.assign(written.download())

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        return DeviceArray(self.gpu, shape, dtype)

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Any:
        number = value.download() if isinstance(value, DeviceArray) else value
        return DeviceArray.upload(self.gpu, np.full(shape, number, dtype))

    def stream(self) -> int:
        return 0
