"""Finds where a call's arrays are, and checks `upstream` and `out` against them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arrays import HOST
from tvmops.runtime.cuda.places import cuda_place
from tvmops.runtime.dtypes import FLOATS, compute_type
from tvmops.runtime.place import Place, Shape
from tvmops.runtime.signature import Input

_DOUBLE = np.dtype(np.float64)


def place_of(operator: str, value: Any) -> Place:
    return HOST if type(value) is np.ndarray else cuda_place(operator, value) or HOST


def accept(operator: str, name: str, value: Any, place: Place) -> Any:
    """Return an argument as an array, which must be in the same place as the first."""
    if place is HOST and type(value) is np.ndarray:
        return value
    found = place_of(operator, value)
    if found != place:
        raise InvalidArgumentError(
            f"{operator}: {name} is {found}, but the first input is {place}. Move all the arrays "
            "to one device and one library."
        )
    return place.accept(operator, name, value)


def accept_untyped(operator: str, spec: Input, value: Any, place: Place, first: Any) -> Any:
    """Return a Python number or list as an array of the type that suits the first input."""
    leader = place.layout(first)[1].name
    real = np.dtype(compute_type(leader) if leader in FLOATS else "float64")
    is_number = type(value) is float or (type(value) is int and abs(value) < 2**63)
    if spec.kind == "float" and is_number:
        return place.full((), float(value), real)
    array = accept(operator, spec.name, value, place)
    if spec.kind == "float":
        plain = array.dtype == _DOUBLE and isinstance(value, list | tuple)
        return array.astype(real) if plain else array
    # NumPy reads an empty list as floats. Only soft labels, with the first's shape, may be.
    soft = spec.kind == "labels" and array.shape == first.shape
    return array if array.size or soft else array.astype(np.int64)


def accept_upstream(operator: str, upstream: Any, place: Place) -> tuple[Any, np.dtype | None]:
    """Return the upstream as a float or an array, with its type unless it is all ones."""
    if upstream is None:
        return 1.0, None
    if isinstance(upstream, float | np.floating) or (
        type(upstream) is int and abs(upstream) < 2**63
    ):
        return float(upstream), _DOUBLE
    array = accept(operator, "upstream", upstream, place)
    return array, place.layout(array)[1]


def upstream_array(
    operator: str, upstream: Any, place: Place, shape: Shape, dtype: np.dtype
) -> tuple[Any, int]:
    """Return what a kernel reads for a result of this shape, and its `UPSTREAM_STEP`."""
    if type(upstream) is float:
        return place.repeated(upstream, dtype), 0
    found, kind = place.layout(upstream)
    if kind.name not in FLOATS or found not in ((), shape):
        raise InvalidArgumentError(
            f"{operator}: upstream is {kind.name} with shape {found}, but must be floating-point "
            f"with the result's shape {shape}."
        )
    return (place.readable(upstream, dtype), 1) if found else (place.repeated(upstream, dtype), 0)


def check_out(
    operator: str, out: Any, place: Place, target: str, inputs: Mapping[str, Any]
) -> bool:
    """Check that `out` can hold the gradient of `target`. Tell whether it is the first input."""
    if place_of(operator, out) != place or (place is HOST and not isinstance(out, np.ndarray)):
        kind = "a NumPy array" if place is HOST else place
        raise InvalidArgumentError(
            f"{operator}: out is a {type(out).__name__}, but must be {kind}."
        )
    ours, (shape, dtype) = (
        place.geometry(place.accept(operator, "out", out)),
        place.layout(inputs[target]),
    )
    if ours.shape != shape or ours.dtype.name != dtype.name:
        raise InvalidArgumentError(
            f"{operator}: out is {ours.dtype.name} with shape {ours.shape}, but the gradient of "
            f"{target} is {dtype.name} with shape {shape}."
        )
    if not ours.writeable:
        raise InvalidArgumentError(f"{operator}: out is read-only, but must be writeable.")
    if any(not stride for _, stride in ours.steps):
        raise InvalidArgumentError(
            f"{operator}: out is a broadcast view, but needs memory for each element."
        )
    first = next(iter(inputs))
    for name, array in inputs.items():
        theirs = place.geometry(array)
        same = (ours.address, ours.dtype, ours.steps) == (
            theirs.address,
            theirs.dtype,
            theirs.steps,
        )
        if not (same and name == first) and place.overlap(out, array):
            raise InvalidArgumentError(
                f"{operator}: out overlaps {name}, but must be {first} itself, or share no memory "
                "with an input."
            )
    return place.overlap(out, inputs[first])
