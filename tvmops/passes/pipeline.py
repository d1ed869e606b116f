"""The passes in order, from a function as it was declared to one that is ready for `fuse`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvmops.ir.cutting import cut
from tvmops.ir.function import Check, Function, Stage
from tvmops.ir.graph import Buffer, Node, reduce
from tvmops.ir.verifier import verify
from tvmops.passes import bounds, faults
from tvmops.passes.consumers import masks, pair_gathers, shaped_consumers
from tvmops.passes.hoist import hoisted
from tvmops.passes.inline import inlined
from tvmops.passes.merge import merged_reductions
from tvmops.passes.partial import with_partial_reductions
from tvmops.passes.products import gathered_products
from tvmops.passes.separate import separated
from tvmops.passes.simplify import simplified
from tvmops.passes.split import with_split_axes
from tvmops.passes.tables import families
from tvmops.transforms.adjoint import Adjoint
from tvmops.transforms.vjp import vjp


@dataclass(frozen=True)
class Goal:
    """What a kernel is to make of a function. `seeds`, `gradients` and `real` are as for `vjp`.

    `axes` names each input's axes. `checks`, if there are any, take the place of the checks of
    indices. Unless the call `waits` for the kernel, bad data gives NaN. `total` receives the sum of
    the first result. Every call has passed the `required` tests.
    """

    real: str
    axes: Mapping[Buffer, Sequence[str]] = field(default_factory=dict)
    seeds: Mapping[Buffer, Adjoint] = field(default_factory=dict)
    gradients: Mapping[Buffer, Buffer] = field(default_factory=dict)
    checks: tuple[Check, ...] | None = None
    waits: bool = True
    total: Buffer | None = None
    required: tuple[Node, ...] = ()


def _bounds(function: Function, goal: Goal) -> Function:
    if goal.checks is None:
        return bounds.checked(function, goal.axes, goal.required)
    return replace(function, checks=goal.checks)


def _vjp(function: Function, goal: Goal) -> Function:
    found = families(function) if goal.gradients else []
    return vjp(function, goal.seeds, goal.gradients, goal.real, pair_gathers(found), masks(found))


def _total(function: Function, goal: Goal) -> Function:
    if goal.total is None:
        return function
    first = function.results[0]
    total = Stage(goal.total, (), reduce("sum", first.value, *first.axes))
    return cut(Function((*function.stages, total)))


def _round_once(function: Function, goal: Goal) -> Function:
    """Writing a result rounds it, so a rounding to its own type can go."""

    def plain(stage: Stage) -> Stage:
        twice = stage.value.op == "rounded" and stage.value.data == stage.buffer.dtype
        return replace(stage, value=stage.value.args[0]) if twice and stage.is_result else stage

    return Function(tuple(map(plain, function.stages)))


PASSES: dict[str, Callable[[Function, Goal], Function]] = {
    "inline": lambda function, goal: inlined(function, marks=goal.checks is None),
    "bounds": _bounds,
    "prefixes": lambda function, goal: with_partial_reductions(function),
    "simplify": lambda function, goal: simplified(function),
    "split axes": lambda function, goal: with_split_axes(function),
    "separate": lambda function, goal: separated(function),
    "vjp": _vjp,
    "faults": lambda function, goal: (faults.reported if goal.waits else faults.poisoned)(function),
    "total": _total,
    "inline again": lambda function, goal: inlined(function),
    "round once": _round_once,
    "gather products": lambda function, goal: gathered_products(function),
    "shape consumers": lambda function, goal: shaped_consumers(function),
    "merge reductions": lambda function, goal: merged_reductions(function),
    "hoist": lambda function, goal: hoisted(function),
}


def run(function: Function, goal: Goal) -> Iterator[tuple[str, Function]]:
    """Yield each pass's name and the function after it, verified."""
    for name, step in PASSES.items():
        function = step(function, goal)
        verify(function, name)
        yield name, function
