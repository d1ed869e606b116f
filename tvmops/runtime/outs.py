"""Checks the caller's arrays that `out=` names, before anything is written."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime import dlpack
from tvmops.runtime.arguments import backend_of
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend, Geometry, Layout
from tvmops.runtime.libraries import library_of
from tvmops.runtime.upstreams import check_count


def one_each(operator: str, out: Any, count: int, is_tuple: bool) -> list[tuple[str, Any]]:
    """Return each result's out, or None, with what a message calls it."""
    if not is_tuple:
        return [("out", out)]
    check_count(operator, "out", out, count, "None where a new array should be made")
    return [(f"out[{number}]", array) for number, array in enumerate(out)]


def writable(operator: str, name: str, out: Any, backend: ArrayBackend) -> Any:
    """Return another library's array as one of the backend's, over the same memory."""
    is_foreign = dlpack.is_needed_for if backend is HOST else dlpack.device_of
    if library_of(out) or not is_foreign(out) or backend_of(operator, out) != backend:
        return out
    return backend.accept(operator, name, out)


def check_result_outs(
    operator: str,
    outs: Sequence[tuple[str, Any]],
    backend: ArrayBackend,
    layouts: Sequence[Layout],
    inputs: Mapping[str, Any],
) -> list[set[str]]:
    """Return, for each out, the names of the inputs that it is."""
    others = {name: backend.geometry(array) for name, array in inputs.items()}
    aliases: list[set[str]] = []
    for (name, out), layout in zip(outs, layouts, strict=True):
        if out is None:
            aliases.append(set())
            continue
        ours = _checked(operator, name, out, backend, layout, "the result")
        rule = "must be exactly an input, or share no memory with an input or another out"
        aliases.append(_aliases(operator, name, ours, others, inputs.keys(), rule))
        others[name] = ours
    return aliases


def check_gradient_out(
    operator: str, out: Any, backend: ArrayBackend, target: str, inputs: Mapping[str, Any]
) -> bool:
    """Check that `out` can hold the gradient of `target`. Tell whether it is the first input."""
    layout, first = backend.layout(inputs[target]), next(iter(inputs))
    ours = _checked(operator, "out", out, backend, layout, f"the gradient of {target}")
    others = {name: backend.geometry(array) for name, array in inputs.items()}
    rule = f"must be {first} itself, or share no memory with an input"
    return bool(_aliases(operator, "out", ours, others, [first], rule))


def _checked(
    operator: str, name: str, out: Any, backend: ArrayBackend, layout: Layout, content: str
) -> Geometry:
    if backend_of(operator, out) != backend or (
        backend is HOST and not isinstance(out, np.ndarray)
    ):
        kind = "a NumPy array" if backend is HOST else backend
        raise InvalidArgumentError(
            f"{operator}: {name} is a {type(out).__name__}, but must be {kind}."
        )
    ours, (shape, dtype) = backend.geometry(backend.accept(operator, name, out)), layout
    if ours.shape != shape or (ours.dtype != dtype and ours.dtype.name != dtype.name):
        raise InvalidArgumentError(
            f"{operator}: {name} is {ours.dtype.name} with shape {ours.shape}, but {content} is "
            f"{dtype.name} with shape {shape}."
        )
    if not ours.writeable:
        raise InvalidArgumentError(f"{operator}: {name} is read-only, but must be writeable.")
    if ours.overlaps_itself:
        raise InvalidArgumentError(
            f"{operator}: {name} is a broadcast view, or its strides make its axes overlap, but it "
            "needs separate memory for each element."
        )
    return ours


def _aliases(
    operator: str,
    name: str,
    ours: Geometry,
    others: Mapping[str, Geometry],
    allowed: Collection[str],
    rule: str,
) -> set[str]:
    found = {other for other, theirs in others.items() if ours.overlaps(theirs)}
    for other in others:
        if other in found and not (other in allowed and ours.is_same(others[other])):
            raise InvalidArgumentError(f"{operator}: {name} overlaps {other}, but {rule}.")
    return found
