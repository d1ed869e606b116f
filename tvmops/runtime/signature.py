"""An operator's argument rules as plain data, which a bundle's manifest can hold."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tvmops.runtime.fields import Constant

REDUCTIONS = ("none", "sum", "mean")

# Names of the kernel arguments that are not an operator's own. No identifier starts with "@".
UPSTREAM = "@upstream"
RESULT = "@result"
GRADIENT = "@d_"
TOTAL = "@total"  # The sum of a loss's rows.
INNER = "@inner"  # The product of the sizes after the class axis.

# An upstream that is one number is given this many times: enough to fill any vector load.
UPSTREAM_REPEATS = 256

# The axes of arrays that broadcast, once neighbours that the same arrays have are merged.
BROADCAST_AXES = tuple(f"axis{number}" for number in range(12))


def gradient_slot(name: str) -> str:
    """Name the kernel argument that receives an input's gradient."""
    return GRADIENT + name


def size_slot(axis: str) -> str:
    """Name the kernel argument that holds an axis's size."""
    return f"#{axis.lstrip('*')}"


@dataclass(frozen=True)
class Input:
    """An array parameter. An axis is a name, a size in digits, or "*name" for any number of axes.

    Labels are hard (integers, without the last axis) or soft (floats, with every axis).
    An input of `transform` may hold "any" of floats, integers and bools.
    A "mask" holds bools or floats, and its first axes may be left out, which makes them 1.
    Probabilities are checked where a loss reads them. A `loose` vector may be a row or a column.
    An input with a `neutral` value is a per-class table: it has no gradient, it is read in the
    compute type, and a kernel that takes it also serves calls that leave it out.
    """

    name: str
    axes: tuple[str, ...]
    kind: Literal["float", "int", "bool", "labels", "any", "mask"] = "float"
    optional: bool = False
    keyword: bool = False
    neutral: Literal["ones", "uniform"] | None = None
    probabilities: bool = False
    loose: bool = False

    @property
    def differentiable(self) -> bool:
        return self.kind not in ("int", "bool") and self.neutral is None

    def axes_for(self, dtype: str) -> tuple[str, ...]:
        """Return the axes that an array of this type has."""
        hard = self.kind == "labels" and "float" not in dtype
        return self.axes[:-1] if hard else self.axes


@dataclass(frozen=True)
class Option:
    """A keyword parameter. A number reaches the kernel at run time.

    A bool, a str, a `static` value, or None for an `optional` one, selects a variant. `at_most`
    names an option that this one may not exceed. A tuple is always static. `items` are the kinds
    of its items, of which "..." repeats the first. With none, it may hold any constants.

    A bool or an optional number that has `unset` selects no variant. The kernel gets that number in
    the place of None or False.
    """

    name: str
    kind: Literal["float", "int", "bool", "str", "tuple", "reduction", "axis"]
    default: Constant = None
    low: float | None = None
    high: float | None = None
    optional: bool = False
    required: bool = False
    choices: tuple[str, ...] = ()
    at_most: str | None = None
    static: bool = False
    items: tuple[Literal["float", "int", "bool", "str", "..."], ...] = ()
    unset: float | None = None

    @property
    def is_choice(self) -> bool:
        return self.unset is None and (self.static or self.kind in ("bool", "str"))

    @property
    def is_switch(self) -> bool:
        """Whether None selects another variant than a number does."""
        return self.optional and self.unset is None and not self.is_choice

    def passed(self, value: Any) -> Any:
        """Return a checked value as a kernel gets it."""
        if self.kind == "reduction":
            return REDUCTIONS.index(value)
        if value is None or value is False:
            return self.unset or 0
        return 1 if value is True else value


@dataclass(frozen=True)
class Signature:
    """All that is needed to check a call and to pass it to a kernel.

    `result` holds the result's axes, unless only tracing can tell them: see `Variant.spec`.
    Inputs that `broadcast` have no named axes: see `Variant.pattern`.
    """

    name: str
    doc: str
    inputs: tuple[Input, ...]
    options: tuple[Option, ...]
    result: tuple[str, ...] | None = None
    broadcasts: bool = False

    @cached_property
    def has_axis(self) -> bool:
        """Whether the caller says which of the first input's axes the body sees last."""
        return any(option.kind == "axis" for option in self.options)

    @cached_property
    def is_loss(self) -> bool:
        """Whether the result is a value for each row, in the compute type, with a reduction."""
        return any(option.kind == "reduction" for option in self.options)

    @cached_property
    def leader(self) -> Input:
        """The input that sets the type: the first that holds floats, as far as kinds tell."""
        return next(s for s in self.inputs if s.kind in ("float", "any") and not s.optional)

    def is_parameter(self, spec: Input) -> bool:
        """An activation has the leader's first axis, such as the batch, and a parameter has not."""
        return spec is not self.leader and not set(self.leader.axes[:1]) & set(spec.axes)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        named = dict.fromkeys(axis for spec in self.inputs for axis in spec.axes)
        return BROADCAST_AXES if self.broadcasts else tuple(named)

    @cached_property
    def python(self) -> inspect.Signature:
        """The signature that help() and editors show."""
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
            parameter(
                option.name,
                parameter.KEYWORD_ONLY,
                default=parameter.empty if option.required else option.default,
            )
            for option in self.options
        ]
        return inspect.Signature(inputs + options)
