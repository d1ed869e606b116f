"""Offers nests to a target's rules, and works out when each rule's steps run."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tvmops.ir.graph import FALSE, TRUE, Buffer, Node, argument, walk
from tvmops.ir.nest import Nest, NestKind
from tvmops.ir.program import Program
from tvmops.passes.fuse import nests
from tvmops.passes.residuals import residuals_of
from tvmops.runtime.parameters import residual_slot
from tvmops.schedules.knobs import RULE, Knobs

S = TypeVar("S")


@dataclass(frozen=True)
class Schedule(Generic[S]):
    """Steps that compute a nest, for the run-time sizes at which `condition` holds.

    Unless tuning names the rule, it runs only where it is also `preferred`. If it `does_across`,
    the next nest is then done as well. Steps that have several `methods` use the one that holds.
    """

    condition: Node
    steps: Sequence[S]
    preferred: Node = TRUE
    does_across: bool = False
    methods: Mapping[str, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class Rules(Generic[S]):
    """A target's rules by name. Each takes a nest and a machine, once `prepared`, and knobs."""

    by_kind: Mapping[NestKind, Mapping[str, Callable[..., Schedule[S] | None]]]
    prepared: Callable[..., tuple[Any, ...]] = lambda *given: given


@dataclass(frozen=True)
class Choice(Generic[S]):
    """A step, its nest, the rule that made it, the rule's own condition, and when the step runs.

    Nests that differ only in their temporaries, as an iteration's do, share their steps and so
    their code. `aliases` maps the temporaries of the first such nest to this one's.
    """

    nest: Nest
    rule: str
    condition: Node
    active: Node
    step: S
    aliases: Mapping[Buffer, Buffer]
    methods: Mapping[str, Node]

    def meant(self, temporary: Buffer) -> Buffer:
        return self.aliases.get(temporary, temporary)

    def needs(self, temporary: Buffer) -> Node:
        """Return when it must have memory. Only a rule's own depends on which rule runs."""
        return self.active if temporary.scratch else self.nest.when


def choose(
    program: Program,
    rules: Rules[S],
    *machine: object,
    knobs: Knobs | None = None,
) -> list[Choice[S]]:
    """At run time, the first rule whose condition holds does a nest's work."""
    knobs = knobs or Knobs()
    named = knobs.settings.get(RULE)
    choices, done = [], FALSE
    first: dict[Hashable, tuple[list[Buffer], dict[str, Schedule[S] | None]]] = {}
    for nest in nests(program.function):
        remaining, done = nest.when & ~done, FALSE
        pattern, temporaries = _pattern(nest)
        if pattern not in first:
            given = rules.prepared(nest, *machine)
            offered = sorted(rules.by_kind[nest.kind].items(), key=lambda rule: rule[0] != named)
            first[pattern] = (
                temporaries,
                {name: rule(*given, knobs.of(name)) for name, rule in offered},
            )
        aliases = dict(zip(first[pattern][0], temporaries, strict=True))
        for name, schedule in first[pattern][1].items():
            if schedule is None:
                continue
            preferred = TRUE if name == named else schedule.preferred
            condition = knobs.specialised(schedule.condition & preferred)
            if (active := remaining & condition) is not FALSE:
                choices += [
                    Choice(nest, name, condition, active, s, aliases, schedule.methods)
                    for s in schedule.steps
                ]
            remaining &= ~condition
            done |= active if schedule.does_across else FALSE
    return choices


def residual_addresses(choices: Sequence[Choice[S]]) -> dict[Buffer, Node]:
    """Return the temporaries that are not in working memory, each with its kernel argument."""
    found = residuals_of([choice.nest for choice in choices])
    return {buffer: argument(residual_slot(number)) for number, buffer in enumerate(found)}


def _pattern(nest: Nest) -> tuple[Hashable, list[Buffer]]:
    """Return all of a nest but which temporaries it uses, and those in order."""
    stores, temporaries = (*nest.stores, *nest.across), dict[Buffer, int]()
    numbers = {
        node: n for n, node in enumerate(walk(x for s in stores for x in (*s.axes, s.value)))
    }

    def described(data: object) -> Hashable:
        if not isinstance(data, Buffer):
            return repr(data)
        place = temporaries.setdefault(data.memory, len(temporaries)) if data.temporary else None
        return data.name, place, data.dtype, data.shape, data.strides

    nodes = [(n.op, n.dtype, *map(numbers.get, n.args), described(n.data)) for n in numbers]
    written = [(described(s.buffer), s.axes, numbers[s.value]) for s in stores]
    return (nest.kind, nest.pairs, len(nest.stores), *nodes, *written), list(temporaries)
