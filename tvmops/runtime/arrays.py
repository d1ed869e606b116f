"""Turns what callers pass into arrays that a kernel can read and write."""

import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime import dlpack
from tvmops.runtime.backend import ArrayBackend, Geometry, Shape
from tvmops.runtime.signature import UPSTREAM_REPEATS

_addressof, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer

# On the CPU an out-of-range index reads element 0 instead, so an empty array needs one.
_SPARE = np.zeros(8)
NOTHING = _SPARE.ctypes.data

MOST_AXES = 64  # As in NumPy, which also refuses lists that are nested more deeply.
_FLAT = (str, bytes, bytearray, memoryview, range)  # Sequences that can hold no array.

HUGE_PAGE = 2 << 20
HUGE_PAGES_FROM = 4 << 20  # As in NumPy.
FRESH_PAGES_FROM = 32 << 20  # Below this, malloc reuses memory that has been faulted in.


def address(array: Any) -> int:
    """Return where an array's elements start, or 0 for None."""
    if array is None:
        return 0
    try:  # This takes a quarter of the time of `array.ctypes`, which would double a small call's.
        return _addressof(_first_byte(array))
    except (TypeError, ValueError):  # It is read-only, strided, empty or bfloat16.
        return array.ctypes.data if array.size else NOTHING


def as_array(operator: str, name: str, array: Any) -> np.ndarray:
    """Return `array` as a NumPy array, without a copy if it is one."""
    if type(array) is np.ndarray:
        return array
    check_unmasked(operator, name, array)
    if (jax := sys.modules.get("jax")) and isinstance(array, jax.core.Tracer):
        raise UnsupportedError(
            f"{operator}: {name} is a traced JAX array, which has no values to read. Pass a JAX "
            "array as the first input too, and no `out`."
        )
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(array):
        raise InvalidArgumentError(f"{operator}: {name} is a sparse array, but must be dense.")
    if dlpack.is_needed_for(array):
        kind = int(array.__dlpack_device__()[0])
        if kind not in (dlpack.CPU, dlpack.PINNED):
            raise InvalidArgumentError(
                f"{operator}: {name} is on a device of DLPack's type {kind}, but must be on "
                "the CPU or on CUDA."
            )
        where, owner = dlpack.borrow(operator, name, array)
        return where.as_numpy(owner)
    try:
        converted = np.asanyarray(array)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"{operator}: {name} cannot be read as an array of numbers: {str(error).rstrip('.')}."
        ) from None
    check_unmasked(operator, name, converted)  # Its `__array__` may give a masked array.
    return np.asarray(converted)


def check_unmasked(operator: str, name: str, value: Any) -> None:
    """Refuse a masked element, at any depth of lists: a conversion would drop its mask."""
    if "numpy.ma" not in sys.modules:
        return
    level = [value]
    for _ in range(MOST_AXES + 1):
        kinds = set(map(type, level))
        masked = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
        if masked and any(map(np.ma.is_masked, level)):
            raise InvalidArgumentError(
                f"{operator}: {name} is a masked array, or holds one, and the mask would be lost. "
                "Fill the masked elements first, with .filled(...)."
            )
        nested = {k for k in kinds if issubclass(k, Sequence) and not issubclass(k, _FLAT)}
        if not nested:
            return
        rows = {id(item): item for item in level if type(item) in nested}  # A list may hold itself.
        level = list(itertools.chain.from_iterable(rows.values()))


def is_clean(array: Any, dtype: np.dtype) -> bool:
    flags = array.flags
    return array.dtype == dtype and flags.c_contiguous and flags.aligned


def dense_copy(array: Any, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "u" and array.dtype.itemsize == 8:
        # A plain cast would wrap large values into negative ones, such as ignore_index.
        clean = np.empty(array.shape, dtype)
        return np.minimum(array, np.iinfo(dtype).max, out=clean, casting="unsafe")
    return np.array(array, dtype, order="C")


def allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return memory for a result. A large one lies wholly on huge pages, where there are any.

    NumPy asks for huge pages, but its two ends fall on small ones, whose faults take a twentieth
    of a call.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < FRESH_PAGES_FROM:
        return np.empty(shape, dtype)
    try:
        block = np.empty((-(-size // HUGE_PAGE) + 1) * HUGE_PAGE, np.uint8)
    except (MemoryError, ValueError):  # NumPy raises the second from 2^63 bytes on.
        raise MemoryError(
            f"tvmops: there is not enough memory for a {dtype.name} result of shape {shape}."
        ) from None
    return np.ndarray(shape, dtype, block, -address(block) % HUGE_PAGE)


@functools.cache
def _ones(dtype: np.dtype) -> np.ndarray:
    return np.ones(UPSTREAM_REPEATS, dtype)


class NumpyBackend(ArrayBackend):
    """NumPy arrays, and whatever converts to them."""

    gpu = None
    accept = staticmethod(as_array)
    address = staticmethod(address)
    is_clean = staticmethod(is_clean)
    copy = staticmethod(dense_copy)
    empty = staticmethod(allocate)

    def __str__(self) -> str:
        return "in the host's memory"

    def geometry(self, array: Any) -> Geometry:
        return Geometry(
            address(array), array.shape, array.dtype, array.strides, array.flags.writeable
        )

    def full(self, shape: Shape, value: Any, dtype: np.dtype) -> Any:
        return np.full(shape, value, dtype) if shape else np.array(value, dtype)

    def repeated(self, value: Any, dtype: np.dtype) -> Any:
        return _ones(dtype) if value == 1 else super().repeated(value, dtype)

    def deliver(self, out: Any, written: Any) -> None:
        if written is not out:
            out[...] = written

    def result(self, array: Any) -> Any:
        return array if array.ndim else array[()]


HOST = NumpyBackend()
