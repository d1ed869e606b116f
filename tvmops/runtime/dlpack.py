"""Reads any library's arrays through DLPack, and lends ours, with no copy."""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.backend import Geometry
from tvmops.runtime.dtypes import numpy_type

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
DEFAULT_STREAM = 1  # The protocol's name for CUDA's legacy default stream.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_READ_ONLY, _IS_COPY = 1, 2
_VERSIONED = b"dltensor_versioned"

_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_content_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """A DLTensor."""

    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("head", c_uint64 * 3), ("flags", c_uint64), ("tensor", Tensor))


def tensor_in(capsule: Any) -> tuple[Tensor, int]:
    """Return a capsule's tensor and its flags. They last as long as the capsule."""
    name = _name_of(capsule)
    if name != _VERSIONED:
        return Tensor.from_address(_content_of(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_content_of(capsule, name))
    return managed.tensor, managed.flags


def device_of(value: Any) -> tuple[int, int] | None:
    """Return None for what is no DLPack array. JAX's traced arrays only seem to be."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__dlpack__"):
        return None
    try:
        kind, number = value.__dlpack_device__()
    except (AttributeError, TypeError, BufferError):
        return None
    return int(kind), int(number)


def is_needed_for(value: Any) -> bool:
    """Tell whether this is a DLPack array that NumPy cannot convert by `__array__`."""
    return bool(device_of(value)) and not hasattr(value, "__array__")


def borrow(operator: str, name: str, value: Any, **how: Any) -> tuple[Geometry, object]:
    """Return where an array is, and what keeps it there."""
    try:
        try:
            capsule = value.__dlpack__(**how, max_version=(1, 0))
        except TypeError:  # The protocol asks for this second try, for libraries before version 1.
            capsule = value.__dlpack__(**how)
        tensor, flags = tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{operator}: {name} cannot be read through DLPack: {str(error).rstrip('.')}."
        ) from None
    dtype, shape = _type_of(operator, name, tensor), tuple(tensor.shape[: tensor.ndim])
    dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense
    strides, writeable = (
        tuple(n * dtype.itemsize for n in steps),
        not flags & (_READ_ONLY | _IS_COPY),
    )
    return Geometry(tensor.data + tensor.byte_offset, shape, dtype, strides, writeable), capsule


def _type_of(operator: str, name: str, tensor: Tensor) -> np.dtype:
    kind = next((kind for kind, code in _CODES.items() if code == tensor.code), None)
    widths = {"float": (16, 32, 64), "bfloat": (16,), "bool": (8,)}.get(kind or "", (8, 16, 32, 64))
    if kind is None or tensor.bits not in widths or tensor.lanes != 1:
        raise InvalidArgumentError(
            f"{operator}: {name} has a type that no kernel reads: DLPack's code {tensor.code}, "
            f"with {tensor.bits} bits and {tensor.lanes} lanes."
        )
    return numpy_type(kind if kind == "bool" else f"{kind}{tensor.bits}")


def lend(where: Geometry, owner: object, device: tuple[int, int]) -> Any:
    """Return a capsule. NumPy makes it, since its deleter is safe in any thread and at exit."""
    capsule = where.as_numpy(owner).view(f"u{where.dtype.itemsize}").__dlpack__()
    tensor, _ = tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[where.dtype.name.rstrip("0123456789")]
    return capsule
