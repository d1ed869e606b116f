"""The interface between a call and its arrays: one array library on one device."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvmops.runtime.signature import UPSTREAM_REPEATS
from tvmops.runtime.threads import get_num_threads

Shape = tuple[int, ...]
Layout = tuple[Shape, np.dtype]
Layouts = tuple[Layout | None, ...]  # Each input's, if it is given.


@dataclass(frozen=True)
class Geometry:
    """Where an array's elements are. Strides are in bytes.

    It is `lazy` if the memory does not hold the values: PyTorch may only note that they are
    negated, or all zero.
    """

    address: int
    shape: Shape
    dtype: np.dtype
    strides: tuple[int, ...]
    writeable: bool = True
    lazy: bool = False

    @cached_property
    def steps(self) -> list[tuple[int, int]]:
        """The size and stride of each axis along which an index can move."""
        pairs = zip(self.shape, self.strides, strict=True)
        return [(size, stride) for size, stride in pairs if size > 1 and all(self.shape)]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        reaches = [(size - 1) * stride for size, stride in self.steps]
        low = self.address + sum(min(reach, 0) for reach in reaches)
        return low, low + (sum(map(abs, reaches)) + self.dtype.itemsize) * all(self.shape)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements share memory. Only strides that no slicing gives need a search."""
        span = self.dtype.itemsize
        for stride, size in sorted((abs(stride), size) for size, stride in self.steps):
            if not stride:
                return True
            if stride < span:
                starts = sum(np.ix_(*(np.arange(count) * step for count, step in self.steps)))
                return bool((np.diff(np.sort(starts, None)) < self.dtype.itemsize).any())
            span += (size - 1) * stride
        return False

    def is_same(self, other: "Geometry") -> bool:
        """Tell whether the two have the same elements in the same memory."""
        same = (self.address, self.shape, self.dtype) == (other.address, other.shape, other.dtype)
        return same and self.steps == other.steps

    def overlaps(self, other: "Geometry") -> bool:
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        near = max(low, other_low) < min(high, other_high)
        return near and (self.is_same(other) or np.shares_memory(self._moved(), other._moved()))

    def _moved(self) -> np.ndarray:
        """Return an array that is never read. It is a byte further on, since 0 is no address."""
        raw = np.dtype(f"V{self.dtype.itemsize}")
        return replace(self, address=self.address + 1, dtype=raw).as_numpy(None)

    def as_numpy(self, owner: object) -> np.ndarray:
        """Return an array over this memory, which keeps its owner. Only the host's may be read."""
        interface = {
            "data": (self.address or self.dtype.itemsize, not self.writeable),  # NumPy refuses 0.
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "version": 3,
        }
        held = SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(held).view(self.dtype)

    def is_clean(self, dtype: np.dtype) -> bool:
        """Tell whether a kernel can use this memory as an array of `dtype`."""
        sizes = [size for size, _ in self.steps]
        dense = [dtype.itemsize * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        aligned = self.dtype == dtype and self.address % dtype.itemsize == 0
        return aligned and not self.lazy and [stride for _, stride in self.steps] == dense


class ArrayBackend:
    """One device's memory, as one array library uses it."""

    gpu: Any  # None for the host.

    def accept(self, operator: str, name: str, array: Any) -> Any:
        """Return an argument of this backend as an array, or raise."""
        return array

    def dense(self, array: Any) -> Any:
        """Return an upstream with every element stored. Autograd may have made it sparse."""
        return array

    def check_untraced(self, operator: str) -> None:
        """Raise if a tracer would miss the backward pass that is about to run."""

    def adopt(self, array: np.ndarray) -> Any:
        """Return an array that was read from a list as one of this backend's, if that is free."""
        return array

    def numpy(self, array: Any) -> np.ndarray:
        """Return an array in the host's memory as NumPy sees it, with no copy."""
        return array

    def thread_count(self) -> int:
        """Return the most threads that a CPU kernel may use on these arrays."""
        return get_num_threads()

    def layout(self, array: Any) -> tuple[Shape, np.dtype]:
        return array.shape, array.dtype

    def geometry(self, array: Any) -> Geometry:
        raise NotImplementedError

    def address(self, array: Any) -> int:
        """Return where the elements start, or 0 for None."""
        raise NotImplementedError

    def is_clean(self, array: Any, dtype: np.dtype) -> bool:
        """Tell whether a kernel can read the array as a dense one of `dtype`."""
        return self.geometry(array).is_clean(dtype)

    def readable(self, array: Any, dtype: np.dtype) -> Any:
        """Return the array itself if a kernel can read it as `dtype`, or else one clean copy."""
        return array if self.is_clean(array, dtype) else self.copy(array, dtype)

    def copy(self, array: Any, dtype: np.dtype) -> Any:
        """Return a dense copy of this type. Too large a uint64 becomes the largest int64."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        raise NotImplementedError

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Any:
        """Return an array filled with a number, or with an array of no axes."""
        raise NotImplementedError

    def repeated(self, value: Any, dtype: np.dtype) -> Any:
        """Return what stands for an upstream that is the same everywhere. It is only read."""
        return self.full((UPSTREAM_REPEATS,), value, dtype)

    def one_value(self, array: Any) -> Any:
        """Return a view of no axes if an array repeats one element, or else the array."""
        return array

    def deliver(self, out: Any, written: Any) -> None:
        """Finish a result for the caller's array, which the kernel may have written itself."""

    def result(self, array: Any) -> Any:
        """Return a result as the array library's own reductions would."""
        return array
