"""One call to check, with the results that it should give."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.limits import Exact


def named(word: str, value: Any) -> dict[str, Any]:
    """Return a result by the name that a message gives it, or each of a tuple with its place."""
    if isinstance(value, tuple):
        return {f"{word}[{number}]": each for number, each in enumerate(value)}
    return {word: value}


@dataclass(frozen=True)
class CaseGroup:
    """The type of the input that sets it, and the other inputs given, as `--with` names them."""

    dtype: str
    extra: Mapping[str, str | None]

    def __str__(self) -> str:
        return " ".join(name + (f":{t}" if t else "") for name, t in self.extra.items()) or "-"


@dataclass(frozen=True)
class Case:
    """A call and its exact results. If `differenced`, it also suits finite differences.

    If the declaration `rounds` a value to fewer bits, those are taken without that. For a tuple
    of results, `value` and `upstream` are tuples.
    """

    inputs: Mapping[str, np.ndarray]
    options: Mapping[str, Any]
    upstream: Any
    value: Exact | tuple[Exact, ...]
    gradients: Mapping[str, Exact]
    differenced: bool = False
    rounds: bool = False

    @property
    def values(self) -> dict[str, Exact]:
        return named("value", self.value)

    @property
    def results(self) -> list[Exact]:
        return [*self.values.values(), *self.gradients.values()]

    def __str__(self) -> str:
        shapes = [f"{name} of shape {array.shape}" for name, array in self.inputs.items()]
        return ", ".join([*shapes, *(f"{name}={value!r}" for name, value in self.options.items())])
