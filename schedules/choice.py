"""Offers nests to a target's rules, and works out when each rule's steps run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tvmops.compiler.graph import FALSE, Node
from tvmops.compiler.nests import nests
from tvmops.compiler.program import Program

S = TypeVar("S")


@dataclass(frozen=True)
class Schedule(Generic[S]):
    """Steps that compute a nest, for the run-time sizes at which `condition` holds.

    If it `does_across`, the next nest is then done as well.
    """

    condition: Node
    steps: Sequence[S]
    does_across: bool = False


@dataclass(frozen=True)
class Choice(Generic[S]):
    """A step, the rule that made it, the rule's own condition, and when the step runs."""

    rule: str
    condition: Node
    active: Node
    step: S


def choose(
    program: Program, rules: Mapping[str, Callable[..., Schedule[S] | None]], *settings: object
) -> list[Choice[S]]:
    """At run time, the first rule whose condition holds does a nest's work."""
    choices, done = [], FALSE
    for nest in nests(program):
        remaining, done = ~done, FALSE
        for name, rule in rules.items():
            if remaining is not FALSE and (schedule := rule(nest, *settings)):
                active = remaining & schedule.condition
                choices += [Choice(name, schedule.condition, active, s) for s in schedule.steps]
                remaining &= ~schedule.condition
                done |= active if schedule.does_across else FALSE
    return choices
