"""An operator's argument rules as plain data, which a bundle's manifest can hold."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

REDUCTIONS = ("none", "sum", "mean")

# Names of the kernel arguments that are not an operator's own. No identifier starts with "@".
UPSTREAM = "@upstream"
UPSTREAM_STEP = "@upstream_step"  # 1 when each row of a loss has its own upstream, else 0.
RESULT = "@result"
TOTAL = "@total"  # The sum of a loss's rows.
INNER = "@inner"  # The product of the sizes after the class axis.


def gradient_slot(name: str) -> str:
    """Name the kernel argument that receives an input's gradient."""
    return f"@d_{name}"


def size_slot(axis: str) -> str:
    """Name the kernel argument that holds an axis's size."""
    return f"#{axis.lstrip('*')}"


@dataclass(frozen=True)
class Input:
    """An array parameter. An axis that starts with "*" stands for any number of axes.

    Labels are hard (integers, without the last axis) or soft (floats, with every axis).
    An input with a `neutral` value is a per-class table: it has no gradient, it is read in the
    compute type, and a kernel that takes it also serves calls that leave it out.
    """

    name: str
    axes: tuple[str, ...]
    kind: Literal["float", "int", "labels"] = "float"
    optional: bool = False
    keyword: bool = False
    neutral: Literal["ones", "uniform"] | None = None

    @property
    def differentiable(self) -> bool:
        return self.kind != "int" and self.neutral is None

    def axes_for(self, dtype: str) -> tuple[str, ...]:
        """Return the axes that an array of this type has."""
        hard = self.kind == "labels" and "float" not in dtype
        return self.axes[:-1] if hard else self.axes


@dataclass(frozen=True)
class Option:
    """A keyword parameter, which reaches the kernel at run time. None selects a variant."""

    name: str
    kind: Literal["float", "int", "reduction", "axis"]
    default: Any = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Signature:
    """All that is needed to check a call and to pass it to a kernel."""

    name: str
    doc: str
    inputs: tuple[Input, ...]
    options: tuple[Option, ...]
    result: tuple[str, ...]

    @cached_property
    def has_axis(self) -> bool:
        return any(option.kind == "axis" for option in self.options)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis for spec in self.inputs for axis in spec.axes))

    @cached_property
    def pointer_slots(self) -> tuple[str, ...]:
        names = [spec.name for spec in self.inputs]
        return (*names, UPSTREAM, RESULT, TOTAL, *map(gradient_slot, names))

    @cached_property
    def slots(self) -> tuple[str, ...]:
        """Name a kernel's 8-byte arguments in order. The bundle format fixes this order."""
        sizes = map(size_slot, self.axes)
        options = (option.name for option in self.options)
        return (*self.pointer_slots, *sizes, INNER, UPSTREAM_STEP, *options)

    def python(self) -> inspect.Signature:
        """Return the signature that help() and editors show."""
        parameter = inspect.Parameter
        inputs = [
            parameter(
                spec.name,
                parameter.KEYWORD_ONLY if spec.keyword else parameter.POSITIONAL_OR_KEYWORD,
                default=None if spec.optional else parameter.empty,
            )
            for spec in self.inputs
        ]
        options = [
            parameter(option.name, parameter.KEYWORD_ONLY, default=option.default)
            for option in self.options
        ]
        return inspect.Signature(inputs + options)
