"""Finds where a call's arrays are, and checks `upstream` and `out` against them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arrays import HOST
from tvmops.runtime.cuda.places import cuda_place
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.place import Place, Shape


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


def upstream_array(
    operator: str, upstream: Any, place: Place, shape: Shape, dtype: np.dtype
) -> Any:
    """Return the gradient that arrives at a result of this shape and type."""
    if upstream is None:
        return place.full(shape, 1.0, dtype)
    if isinstance(upstream, float | np.floating) or (
        type(upstream) is int and abs(upstream) < 2**63
    ):
        return place.full(shape, float(upstream), dtype)
    array = accept(operator, "upstream", upstream, place)
    found, kind = place.layout(array)
    if kind.name not in FLOATS or found not in ((), shape):
        raise InvalidArgumentError(
            f"{operator}: upstream is {kind.name} with shape {found}, but must be floating-point "
            f"with the result's shape {shape}."
        )
    return place.readable(array, dtype) if found == shape else place.full(shape, array, dtype)


def check_out(
    operator: str, out: Any, place: Place, target: str, inputs: Mapping[str, Any]
) -> None:
    """Check that `out` can hold the gradient of `target`. Of the inputs, it may be the first."""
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
