"""PyTorch's tensors, on the CPU and on a GPU."""

import ctypes
import functools
import math
import mmap
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tvmops.errors import InvalidArgumentError, UnavailableError, UnsupportedError
from tvmops.integrations.torch.tracers import is_recorded
from tvmops.runtime import arrays, threads
from tvmops.runtime.backend import ArrayBackend, Geometry, Shape
from tvmops.runtime.cuda.backends import CudaBackend, find_gpu
from tvmops.runtime.dtypes import FLOATS, numpy_type

# Results then lie in memory that NumPy allocates, so they cannot be resized.
FILLS_HOLES = ContextVar("tvmops fills holes", default=False)
_ALIGNMENT = 64  # PyTorch's own. The last bits of MKL's products depend on it.
_LARGEST_INDEX = np.iinfo(np.int64).max
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_POPULATE_WRITE = 23  # Linux 5.14 has this advice. Earlier ones refuse it, which does no harm.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def backend_of(operator: str, tensor: Any) -> ArrayBackend:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(
            f"{operator}: an array is a Proxy of torch.fx.symbolic_trace, which has no shape or "
            "type to read. Use torch.compile or torch.export."
        )
    if tensor.is_cuda:
        return CudaTensors(find_gpu(operator, tensor.device.index), tensor.device)
    return HOST_TENSORS if tensor.is_cpu else OtherTensors(tensor.device)


def is_wrapper(tensor: Any) -> bool:
    """Tell whether a subclass stands in for the tensor's memory, as a fake or sharded one does."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def is_dtensor(value: Any) -> bool:
    """Tell a DTensor without importing its package, which takes a second."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return numpy_type(name) if name in FLOATS or name in np.sctypeDict else None


@functools.cache
def torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


def check_dense(operator: str, name: str, tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgumentError(
            f"{operator}: {name} is a sparse or nested tensor, but must be dense."
        )
    if numpy_dtype(tensor.dtype) is None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise InvalidArgumentError(f"{operator}: {name} is {dtype}, which tvmops does not read.")


class Tensors(ArrayBackend):
    device: Any

    def __str__(self) -> str:
        return f"a PyTorch tensor on {self.device}"

    def accept(self, operator: str, name: str, array: Any) -> Any:
        check_dense(operator, name, array)
        try:
            has_memory = not is_wrapper(array) and (
                array.data_ptr() or not array.numel() or array._is_zerotensor()
            )
        except RuntimeError:
            has_memory = False
        if not has_memory:
            raise UnsupportedError(
                f"{operator}: {name} is a tensor with no memory of its own, as one that is "
                "sharded or freed. Inside torch.func, only a plain call works."
            )
        return array

    def dense(self, array: Any) -> Any:
        sparse = isinstance(array, torch.Tensor) and array.layout is not torch.strided
        return array.to_dense() if sparse and not array.is_nested else array

    def check_untraced(self, operator: str) -> None:
        if is_recorded():
            raise UnsupportedError(
                f"{operator}: a backward pass is being traced, but its forward pass was not. "
                "Trace the two together."
            )

    def layout(self, array: Any) -> tuple[Shape, Any]:
        return tuple(array.shape), numpy_dtype(array.dtype)

    def geometry(self, array: Any) -> Geometry:
        strides = tuple(step * array.element_size() for step in array.stride())
        zero = array._is_zerotensor()
        lazy = zero or array.is_neg()
        return Geometry(array.data_ptr(), *self.layout(array), strides, not zero, lazy)

    def address(self, array: Any) -> int:
        return 0 if array is None else array.data_ptr()

    def is_clean(self, array: Any, dtype: np.dtype) -> bool:
        same = array.dtype is torch_dtype(dtype) and array.is_contiguous() and not array.is_neg()
        return same and array.data_ptr() % dtype.itemsize == 0 and not array._is_zerotensor()

    def copy(self, array: Any, dtype: np.dtype) -> Any:
        clean = self.empty(array.shape, dtype).copy_(array.detach())
        if array.dtype is torch.uint64:  # Large values must not wrap into ignore_index.
            clean.masked_fill_(clean < 0, _LARGEST_INDEX)
        return clean

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Any:
        if isinstance(value, float):  # PyTorch refuses a number that rounds to infinity.
            return self.empty(shape, dtype).fill_(float(dtype.type(value)))
        if isinstance(value, int):
            return self.empty(shape, dtype).fill_(value)
        return self.empty(shape, dtype).copy_(value.detach())

    def one_value(self, array: Any) -> Any:
        expanded = array.ndim and not any(array.stride()) and array.numel()
        return array[(0,) * array.ndim] if expanded else array

    def deliver(self, out: Any, written: Any) -> None:
        if written is not out:
            out.detach().copy_(written)
        torch.autograd.graph.increment_version(out)


class HostTensors(Tensors):
    gpu = None
    device = torch.device("cpu")

    def adopt(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else array

    def numpy(self, array: Any) -> np.ndarray:
        plain = array.detach().clone() if self.geometry(array).lazy else array.detach()
        if plain.dtype is torch.bfloat16:
            return plain.view(torch.int16).numpy().view(numpy_type("bfloat16"))
        return plain.numpy()

    def thread_count(self) -> int:
        return min(threads.get_num_threads(), torch.get_num_threads())

    def address(self, array: Any) -> int:
        return 0 if array is None else array.data_ptr() if array.numel() else arrays.NOTHING

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        size = math.prod(shape) * dtype.itemsize
        if size < arrays.HUGE_PAGES_FROM:
            return torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)
        if size < arrays.FRESH_PAGES_FROM and FILLS_HOLES.get():
            return _in_a_hole(shape, torch_dtype(dtype), size)
        try:
            tensor = super().empty(shape, dtype)
        except RuntimeError:
            raise MemoryError(
                f"tvmops: there is not enough memory for a {dtype.name} tensor of shape {shape}."
            ) from None
        _prepare_pages(tensor.data_ptr(), size)
        return tensor


@dataclass(frozen=True)
class CudaTensors(Tensors, CudaBackend):
    device: Any

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream


@dataclass(frozen=True)
class OtherTensors(Tensors):
    device: Any

    def accept(self, operator: str, name: str, array: Any) -> Any:
        raise UnavailableError(f"{operator}: {name} is {self}, but must be on the CPU or on CUDA.")


def _in_a_hole(shape: Shape, dtype: Any, size: int) -> Any:
    """Allocate by plain malloc, which can take the place of a freed tensor of the same size.

    PyTorch's aligned allocation asks glibc for a little more than it keeps, so it cannot. Between
    the tensors that a forward pass keeps, all that it frees would stay empty.
    """
    memory = np.empty(size, np.uint8)
    if arrays.address(memory) % _ALIGNMENT:
        del memory
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    storage = torch.from_numpy(memory[-arrays.address(memory) % _ALIGNMENT :][:size])
    return storage.new_empty(0, dtype=dtype).set_(storage.untyped_storage(), 0, shape)


def _prepare_pages(address: int, size: int) -> None:
    """Ask for huge pages, as NumPy does and PyTorch does not: small ones triple a call's time."""
    start, end = address - address % mmap.PAGESIZE, address + size
    _madvise(start, end - start, mmap.MADV_HUGEPAGE)
    if size >= arrays.FRESH_PAGES_FROM:  # Both ends stay on small ones, which come cheaper at once.
        _madvise(start, -start % arrays.HUGE_PAGE, _POPULATE_WRITE)
        _madvise(end - end % arrays.HUGE_PAGE, end % arrays.HUGE_PAGE, _POPULATE_WRITE)


HOST_TENSORS = HostTensors()
