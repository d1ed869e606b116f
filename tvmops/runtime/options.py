"""Checks a call's keyword values."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from tvmops.errors import CallError, InvalidArgumentError
from tvmops.runtime.arrays import check_unmasked
from tvmops.runtime.fields import DEEPEST_CONSTANT
from tvmops.runtime.signature import REDUCTIONS, Option, Signature

T = TypeVar("T")
_LISTS = (tuple, list)
_INT64 = range(-(2**63), 2**63)
_SPELLED = (float, tuple, np.generic)  # A bfloat16 is no `np.floating`.


@dataclass(frozen=True)
class Deferred:
    """An option that is known, and so checked, only when a traced graph runs."""

    stand_in: Any


def check_names(signature: Signature, given: Mapping[str, Any]) -> None:
    known = {option.name: option for option in signature.options}
    for name in given.keys() - known.keys():
        raise CallError(
            f"{signature.name}: there is no argument named {name}. "
            f"The call is {signature.name}{signature.python}."
        )
    for name in (name for name, option in known.items() if option.required and name not in given):
        raise CallError(
            f"{signature.name}: {name} is missing. The call is {signature.name}{signature.python}."
        )


def check_options(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option's value as a plain Python one, with defaults filled in."""
    check_names(signature, given)
    known = {option.name: option for option in signature.options}
    values = {
        name: checked(signature.name, option, given.get(name, option.default))
        for name, option in known.items()
    }
    for name, option in known.items():
        if not option.at_most or Deferred in map(type, map(given.get, (name, option.at_most))):
            continue
        if values[name] > values[option.at_most]:
            raise InvalidArgumentError(
                f"{signature.name}: {name} is {values[name]}, but must be at most "
                f"{option.at_most} ({values[option.at_most]})."
            )
    return values


def spellings(values: Iterable[Any]) -> list[str]:
    """Return what a cache's key needs to tell -0.0 from 0.0, and (1,) from (1.0,) or (True,)."""
    return [repr(v) for v in values if isinstance(v, _SPELLED) and (isinstance(v, tuple) or not v)]


def distinct(values: Iterable[T]) -> list[T]:
    """Drop repeats, but not values that are only equal."""
    return list({repr(value): value for value in values}.values())


def selected(
    signature: Signature, values: Mapping[str, Any]
) -> tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]:
    """Return what selects a variant: the numbers given in place of None, and the choices."""
    given = [option for option in signature.options if values.get(option.name) is not None]
    return (
        tuple(option.name for option in given if option.is_switch),
        tuple((option.name, values[option.name]) for option in given if option.is_choice),
    )


def checked(operator: str, option: Option, value: Any) -> Any:
    """Return one option's value as a plain Python one, or raise."""
    if isinstance(value, Deferred):
        return value.stand_in
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        check_unmasked(operator, option.name, value)
        value = value.item()
    if value is None and option.optional:
        return None
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if option.kind == "reduction":
        if isinstance(value, str) and value in REDUCTIONS:
            return value
        expected = '"none", "sum" or "mean"'
    elif option.kind == "bool":
        if isinstance(value, bool):
            return value
        expected = "True or False"
    elif option.kind == "str":
        if isinstance(value, str) and value in (option.choices or (value,)):
            return str.__str__(value)
        expected = " or ".join(map(repr, option.choices)) or "a string"
    elif option.kind == "tuple":
        with contextlib.suppress(InvalidArgumentError):
            return _tuple(option.items, value, DEEPEST_CONSTANT)
        expected = f"a tuple of {_describe_items(option.items)}"
    elif option.kind == "float":
        if is_number and _in_range(option, value):
            return float(value)
        expected = describe_range(option)
    else:
        if is_number and isinstance(value, Integral) and int(value) in _INT64:
            return int(value)
        expected = "an integer that fits in 64 bits"
    found = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else repr(value)
    raise InvalidArgumentError(f"{operator}: {option.name} is {found}, but must be {expected}.")


def _tuple(kinds: tuple[Any, ...], value: Any, depth: int) -> tuple[Any, ...]:
    if not (isinstance(value, _LISTS) and depth):
        raise InvalidArgumentError
    if not kinds:
        return tuple([_constant(item, depth - 1) for item in value])
    kinds = kinds[:1] * len(value) if kinds[-1] == "..." else kinds
    if len(kinds) != len(value):
        raise InvalidArgumentError
    return tuple([checked("", Option("", k), item) for k, item in zip(kinds, value, strict=True)])


def _constant(value: Any, depth: int) -> Any:
    if isinstance(value, _LISTS):
        return _tuple((), value, depth)
    value = value.item() if isinstance(value, np.generic) else value
    kind: Any = next((k.__name__ for k in (bool, int, str) if isinstance(value, k)), "float")
    return checked("", Option("", kind, optional=True), value)


def _describe_items(kinds: tuple[str, ...]) -> str:
    return f"the form ({', '.join(kinds)})" if kinds else "numbers, bools, strings, None or tuples"


def _in_range(option: Option, value: Any) -> bool:
    try:
        number = float(value)
    except OverflowError:
        return False
    low = -math.inf if option.low is None else option.low
    high = math.inf if option.high is None else option.high
    return low <= number <= high


def describe_range(option: Option) -> str:
    if option.low is None or option.high is None:
        return "a number"
    return f"a number from {option.low:g} to {option.high:g}"
