"""Turns what callers pass into arrays that a kernel can read and write."""

import ctypes
import sys
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError

# NumPy's C ABI puts the data pointer right after the object header. Reading it there takes
# a sixth of the time of `array.ctypes.data`, which would be half of a small call.
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address

# An out-of-range index reads element 0 instead, so an empty array needs an element 0.
_SPARE = np.zeros(8)

_HUGE_PAGE = 2 << 20
_FRESH_PAGES_FROM = 32 << 20  # Below this, malloc reuses memory that has been faulted in.


def address(array: np.ndarray | None) -> int:
    """Return where an array's elements start, or 0 for None."""
    if array is None:
        return 0
    return _pointer_at(id(array if array.size else _SPARE) + _DATA_OFFSET).value


def as_array(operator: str, name: str, value: Any) -> np.ndarray:
    """Return `value` as a NumPy array, without a copy if it is one."""
    if type(value) is np.ndarray:
        return value
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise InvalidArgumentError(
            f"{operator}: {name} is a masked array, and its mask would be lost. "
            f"Pass {name}.filled(...) instead."
        )
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        raise UnsupportedError(
            f"{operator}: {name} is a PyTorch tensor, but a NumPy array is needed. "
            f"Pass {name}.detach().numpy(), which makes no copy."
        )
    try:
        return np.asarray(value)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgumentError(
            f"{operator}: {name} cannot be read as an array of numbers: {str(error).rstrip('.')}."
        ) from None


def typed_if_empty(indices: Any, first: Any) -> np.ndarray:
    """Read an empty list as integers, unless it has the shape of soft labels. NumPy says floats."""
    return indices if indices.size or indices.shape == first.shape else indices.astype(np.int64)


def readable(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `array` itself if a kernel can read it as `dtype`, or else one clean copy."""
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 8:
        # A plain cast would wrap large values into negative ones, such as ignore_index.
        clean = np.empty(array.shape, dtype)
        return np.minimum(array, np.iinfo(dtype).max, out=clean, casting="unsafe")
    return np.array(array, dtype, order="C")


def allocate_like(array: np.ndarray) -> np.ndarray:
    """Return memory for a result. A large one lies wholly on huge pages, where there are any.

    NumPy asks for huge pages, but its two ends fall on small ones, whose faults take a twentieth
    of a call.
    """
    if array.nbytes < _FRESH_PAGES_FROM:
        return np.empty(array.shape, array.dtype)
    block = np.empty((-(-array.nbytes // _HUGE_PAGE) + 1) * _HUGE_PAGE, np.uint8)
    return np.ndarray(array.shape, array.dtype, block, -address(block) % _HUGE_PAGE)


def check_out(
    operator: str, out: Any, target: str, inputs: dict[str, np.ndarray], reusable: str | None
) -> None:
    """Check that `out` can hold the gradient of `target` and overlaps no input but `reusable`."""
    like = inputs[target]
    if not isinstance(out, np.ndarray):
        found = f"is a {type(out).__name__}, but must be a NumPy array"
    elif out.shape != like.shape or out.dtype.name != like.dtype.name:
        found = (
            f"is {out.dtype.name} with shape {out.shape}, but the gradient of {target} is "
            f"{like.dtype.name} with shape {like.shape}"
        )
    elif not out.flags.writeable:
        found = "is read-only, but must be writeable"
    elif out.size and any(n > 1 and not s for n, s in zip(out.shape, out.strides, strict=True)):
        found = "is a broadcast view, but needs memory for each element"
    else:
        for name, array in inputs.items():
            if not (name == reusable and _same_view(out, array)) and np.shares_memory(out, array):
                allowed = f"be {reusable} itself, or " if reusable else ""
                raise InvalidArgumentError(
                    f"{operator}: out overlaps {name}, but must {allowed}share no memory with "
                    "an input."
                )
        return
    raise InvalidArgumentError(f"{operator}: out {found}.")


def _same_view(a: np.ndarray, b: np.ndarray) -> bool:
    steps = zip(a.shape, a.strides, b.strides, strict=False)
    return (address(a), a.shape, a.dtype) == (address(b), b.shape, b.dtype) and all(
        size == 1 or ours == theirs for size, ours, theirs in steps
    )
