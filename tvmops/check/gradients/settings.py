"""The options of `check_grad`, checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from tvmops.errors import InvalidArgumentError

LOSSES = ("random", "sum", "mean")


def invalid(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"check_grad: {problem}.")


@dataclass(frozen=True)
class Settings:
    index_range: tuple[float, float]
    loss: str
    step: float
    max_rel_error: float
    min_abs_error: float
    directions: int | None
    seed: int

    def __post_init__(self) -> None:
        for name, (holds, expected) in _RULES.items():
            if not holds(value := getattr(self, name)):
                raise invalid(f"{name} is {value!r}, but must be {expected}")

    def span(self, size: int) -> slice:
        """Return the flat elements to check, of an input with this many."""
        start, stop = self.index_range
        return slice(int(start * size), int(stop * size))


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_range(value: Any) -> bool:
    pair = isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_number, value))
    return pair and 0 <= value[0] < value[1] <= 1


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "index_range": (_is_range, "two fractions (start, stop) with 0 <= start < stop <= 1"),
    "loss": (lambda v: isinstance(v, str) and v in LOSSES, '"random", "sum" or "mean"'),
    "step": (lambda v: _is_number(v) and v > 0, "a positive, finite number"),
    "max_rel_error": (
        lambda v: _is_number(v) and 0 <= v < 1,
        "at least 0 and under 1, since no relative error is over 1",
    ),
    "min_abs_error": (lambda v: _is_number(v) and v >= 0, "a finite number, 0 or more"),
    "directions": (lambda v: v is None or (is_integer(v) and v > 0), "a positive integer, or None"),
    "seed": (lambda v: is_integer(v) and v >= 0, "an integer, 0 or more"),
}
