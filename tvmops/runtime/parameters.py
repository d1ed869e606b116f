"""A kernel's parameters as data. The compiler, the call and a manifest all go by this one list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.signature import (
    INNER,
    RESULT,
    TOTAL,
    UPSTREAM,
    Input,
    Signature,
    gradient_slot,
    size_slot,
)

Role = Literal[
    "input",
    "upstream",
    "upstream_step",
    "upstream_given",
    "result",
    "total",
    "gradient",
    "residual",
    "computes_residuals",
    "size",
    "inner",
    "option",
    "stride",
    "run",
    "jump",
]

# These differ between calls of one layout, and come first in a kernel's list.
PER_CALL = get_args(Role)[: get_args(Role).index("size")]
LAYOUT = ("stride", "run", "jump")
COMPUTES_RESIDUALS = "@computes_residuals"  # 0 if they hold what a call on the same inputs left.

# The real axes behind a starred one may lie in this many evenly spaced runs, one inside the other.
# Three hold a batch of transposed heads.
MOST_RUNS = 3


@dataclass(frozen=True)
class Parameter:
    """Eight bytes of a kernel's arguments. `name` is what formulas and generated code call it.

    `of` is the input, axis or option that it belongs to. `number` is a result's place, the place
    of a stride's axis, or which run or jump it is.

    Along an axis that is not its last, element i of an input lies `i * stride` elements on. A
    starred axis adds `i // run * jump` for each of its two runs. A run divides the axis's size, and
    one that is not needed is that size, or 1 for an empty axis, with a jump of 0. Where the class
    axis is not last, i counts the points of the axes before it, and the axes from it on are dense.

    `upstream_step` is 1 if each element has its own upstream, or 0 for one number repeated.
    `upstream_given` is 0 for a result that adds exactly nothing. Its upstream is then zeros.
    """

    name: str
    role: Role
    of: str = ""
    number: int = 0


def result_slot(number: int) -> str:
    return f"{RESULT}{number or ''}"


def residual_slot(number: int) -> str:
    return f"@residual{number}"


def upstream_slot(number: int) -> str:
    return f"{UPSTREAM}{number or ''}"


def step_slot(number: int) -> str:
    return f"{upstream_slot(number)}_step"


def given_slot(number: int) -> str:
    return f"{upstream_slot(number)}_given"


def layout_parameters(spec: Input) -> Iterator[Parameter]:
    """Yield what says where an input's elements lie. Its last axis is always dense."""
    for number, axis in enumerate(spec.axes[:-1]):
        yield Parameter(f"@stride{number}_{spec.name}", "stride", spec.name, number)
        for level in range(MOST_RUNS - 1) if axis.startswith("*") else ():
            yield Parameter(f"@run{level}_{spec.name}", "run", spec.name, level)
            yield Parameter(f"@jump{level}_{spec.name}", "jump", spec.name, level)


def parameters(signature: Signature, spec: CallSpec) -> tuple[Parameter, ...]:
    """Return the parameters of a kernel that is compiled today.

    Those that differ between calls of one layout come first.
    """
    names, numbers = [each.name for each in signature.inputs], range(len(spec.results))
    found = [Parameter(name, "input", name) for name in names]
    for number in numbers:
        found.append(Parameter(upstream_slot(number), "upstream", number=number))
        found.append(Parameter(step_slot(number), "upstream_step", number=number))
        if len(numbers) > 1:
            found.append(Parameter(given_slot(number), "upstream_given", number=number))
    found += [Parameter(result_slot(number), "result", number=number) for number in numbers]
    found.append(Parameter(TOTAL, "total"))
    found += [Parameter(gradient_slot(name), "gradient", name) for name in names]
    found += [Parameter(residual_slot(n), "residual", number=n) for n in range(len(spec.residuals))]
    found += [Parameter(COMPUTES_RESIDUALS, "computes_residuals")] if spec.residuals else []
    found += [Parameter(size_slot(axis), "size", axis) for axis in signature.axes]
    found.append(Parameter(INNER, "inner"))
    found += [Parameter(o.name, "option", o.name) for o in signature.options if not o.is_choice]
    return (*found, *(each for given in signature.inputs for each in layout_parameters(given)))
