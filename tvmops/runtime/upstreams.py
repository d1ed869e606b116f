"""Checks the gradients that arrive at a call's results, and gives them to the kernel."""

import itertools
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arguments import accept
from tvmops.runtime.backend import ArrayBackend, Shape
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.plan import Plan

_DOUBLE = np.dtype(np.float64)
# The type of each upstream, or None where there is none. One type may stand for all of them.
UpstreamTypes = tuple[np.dtype | None, ...]


def accept_upstream(operator: str, upstream: Any, backend: ArrayBackend) -> Any:
    """Return one result's upstream as a float or an array. None stands for ones."""
    if upstream is None:
        return 1.0
    is_int = type(upstream) is int and abs(upstream) < 2**63
    if is_int or isinstance(upstream, float | np.floating):
        return float(upstream)
    return accept(operator, "upstream", backend.dense(upstream), backend)


def upstream_types(operator: str, upstream: Any, backend: ArrayBackend) -> UpstreamTypes:
    """Return what chooses a kernel. Until then, a sequence may be one upstream or several."""
    if upstream is None:
        return ()

    def type_of(item: Any) -> np.dtype:
        item = accept_upstream(operator, item, backend)
        return _DOUBLE if type(item) is float else backend.layout(item)[1]

    items = upstream if isinstance(upstream, tuple | list) else (upstream,)
    types = tuple([None if item is None else type_of(item) for item in items])
    return types[:1] if len(set(types)) == 1 else types


def needs_wide(spec: CallSpec, leader: str, types: UpstreamTypes) -> bool:
    """Tell whether a result of the leader's 16-bit type gets an upstream of another type."""
    results = spec.results if spec.is_tuple else spec.results * len(types)
    return any(
        result.dtype == leader and dtype is not None and dtype.name != leader
        for result, dtype in zip(results, itertools.cycle(types))
    )


def bind_upstreams(
    operator: str, upstream: Any, backend: ArrayBackend, plan: Plan, words: dict[str, int]
) -> list[Any]:
    """Put the upstreams among a kernel's arguments. Return the arrays, which must outlive it."""
    arrays = []
    for result, item in zip(plan.results, _one_each(operator, upstream, plan), strict=True):
        slot, step_slot, given_slot = result.upstream_slots
        given = not plan.is_tuple or (item is not None and result.dtype.name in FLOATS)
        item, dtype = (
            accept_upstream(operator, item if given else 0.0, backend),
            result.upstream_dtype,
        )
        if type(item) is not float:
            check_upstream(operator, item, backend, result.shape)
            item = backend.one_value(item)
        varies = type(item) is not float and bool(item.shape)
        arrays.append(backend.readable(item, dtype) if varies else backend.repeated(item, dtype))
        words[slot], words[step_slot] = backend.address(arrays[-1]), int(varies)
        words[given_slot] = int(given)
    return arrays


def _one_each(operator: str, upstream: Any, plan: Plan) -> Any:
    if not plan.is_tuple:
        return (upstream,)
    if upstream is None:
        return (1.0,) * len(plan.results)
    check_count(operator, "upstream", upstream, len(plan.results), "None for 0")
    return upstream


def check_count(operator: str, name: str, given: Any, count: int, advice: str) -> None:
    """Raise unless an argument has an item for each of a tuple of results."""
    is_sequence = isinstance(given, (tuple, list))
    if not (is_sequence and len(given) == count):
        found = f"has length {len(given)}" if is_sequence else "is not a tuple"
        raise InvalidArgumentError(
            f"{operator}: {name} {found}, but the call returns a tuple of {count}. Give a tuple "
            f"with an item for each result, and {advice}."
        )


def check_upstream(operator: str, upstream: Any, backend: ArrayBackend, shape: Shape) -> None:
    found, kind = backend.layout(upstream)
    if kind.name not in FLOATS or found not in ((), shape):
        raise InvalidArgumentError(
            f"{operator}: upstream is {kind.name} with shape {found}, but must be floating-point "
            f"with the result's shape {shape}."
        )
