"""CuPy's arrays. Nothing here waits for the device."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.runtime.backend import ArrayBackend, Geometry, Shape
from tvmops.runtime.cuda import captures
from tvmops.runtime.cuda.backends import CudaBackend, find_gpu, reported
from tvmops.runtime.libraries import ArrayLibrary

_LARGEST_INDEX = np.iinfo(np.int64).max


class CuPy(ArrayLibrary):
    module = "cupy"

    def owns(self, value: Any) -> bool:
        return isinstance(value, sys.modules["cupy"].ndarray)

    def backend(self, operator: str, array: Any) -> ArrayBackend:
        return CupyBackend(find_gpu(operator, array.device.id), sys.modules["cupy"], array.device)


@dataclass(frozen=True)
class CupyBackend(CudaBackend):
    cupy: Any
    device: Any

    def __str__(self) -> str:
        return f"a CuPy array on GPU {self.device.id}"

    def geometry(self, array: Any) -> Geometry:
        return Geometry(array.data.ptr, array.shape, array.dtype, array.strides)

    def address(self, array: Any) -> int:
        return 0 if array is None else array.data.ptr

    def copy(self, array: Any, dtype: np.dtype) -> Any:
        with self.device:
            if array.dtype == np.uint64:  # Large values must not wrap into ignore_index.
                array = self._kept(self.cupy.minimum(array, np.uint64(_LARGEST_INDEX)))
            return self._kept(array.astype(dtype, order="C"))

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        with self.device:
            return self._kept(self.cupy.empty(shape, dtype))

    def _kept(self, array: Any) -> Any:
        """Return a new array. CuPy's pool, unlike PyTorch's, reuses memory that a graph needs."""
        if (stream := self.cupy.cuda.get_current_stream()).is_capturing():
            with reported(self.gpu), self.gpu.active():
                captures.keep(stream.ptr, array.data)
        return array

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Any:
        result = self.empty(shape, dtype)
        self.deliver(result, value)
        return result

    def deliver(self, out: Any, written: Any) -> None:
        if written is not out:
            with self.device:
                out[...] = written

    def stream(self) -> int:
        with self.device:
            return self.cupy.cuda.get_current_stream().ptr
