"""Finds where a call's arrays are, and turns numbers and lists into arrays there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime import dlpack
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.cuda.backends import DeviceArray, PlainBackend, find_gpu
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, compute_type
from tvmops.runtime.libraries import library_of
from tvmops.runtime.signature import Input

_DOUBLE = np.dtype(np.float64)


def backend_of(operator: str, value: Any) -> ArrayBackend:
    if library := library_of(value):
        return library.backend(operator, value)
    if isinstance(value, DeviceArray):
        return PlainBackend(value.gpu)
    kind, number = dlpack.device_of(value) or (dlpack.CPU, 0)
    on_gpu = kind in (dlpack.CUDA, dlpack.MANAGED)
    return PlainBackend(find_gpu(operator, number)) if on_gpu else HOST


def accept(operator: str, name: str, value: Any, backend: ArrayBackend) -> Any:
    """Return an argument as an array, which must have the same backend as the first."""
    if backend is HOST and type(value) is np.ndarray:
        return value
    found = backend_of(operator, value)
    if found is HOST and backend is not HOST and not hasattr(value, "__array__"):
        raise InvalidArgumentError(
            f"{operator}: {name} is of type {type(value).__name__}, but must be {backend}."
        )
    if found is not backend and found != backend:
        raise InvalidArgumentError(
            f"{operator}: {name} is {found}, but the first input is {backend}. Move all the arrays "
            "to one device and one library."
        )
    return backend.accept(operator, name, value)


def accept_untyped(
    operator: str, spec: Input, value: Any, backend: ArrayBackend, others: Sequence[Any]
) -> Any:
    """Return a Python number or list as an array. `others` are the arrays, with the leader first.

    Floats get the arithmetic's type. So does an int, unless `transform` has no array of floats.
    """
    names = [backend.layout(array)[1].name for array in others]
    leader = next((n for n in (names if spec.kind == "any" else names[:1]) if n in FLOATS), None)
    real = np.dtype(compute_type(leader or ("float32" if spec.kind == "any" else "float64")))
    takes_floats = spec.kind in ("float", "any")
    is_integer = type(value) is int and abs(value) < 2**63
    if takes_floats and (type(value) is float or (is_integer and (leader or spec.kind == "float"))):
        return backend.full((), float(value), real)
    if spec.kind in ("any", "bool") and (type(value) is bool or (is_integer and takes_floats)):
        return backend.full((), value, np.dtype(BOOL if type(value) is bool else INDEX))
    array = HOST.accept(operator, spec.name, value)
    if takes_floats and array.dtype == _DOUBLE and isinstance(value, list | tuple):
        array = array.astype(real)
    # NumPy reads an empty list as floats. Only soft labels, with the first's shape, may be.
    soft = spec.kind == "labels" and array.shape == others[0].shape
    if not (takes_floats or array.size or soft):
        array = array.astype(BOOL if spec.kind == "bool" else INDEX)
    return accept(operator, spec.name, backend.adopt(array), backend)
