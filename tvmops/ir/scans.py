"""Recurrences: states that go along an axis, each step made from the states before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tvmops.ir.graph import Node, intern, substitute
from tvmops.ir.operations import CARRY, SCAN

# Which of a state's values a stage holds: that after each step, before each, or after the last.
Moment = Literal["after", "before", "final"]


@dataclass(frozen=True)
class Scan:
    """`steps` give the new states from `carries`, the old ones. `inits` are the first carries.

    Stages whose scans are equal are its states, and share one loop. Integers and floats may mix.
    """

    along: Node
    reverse: bool
    carries: tuple[Node, ...]
    steps: tuple[Node, ...]
    inits: tuple[Node, ...]

    @staticmethod
    def of(node: Node) -> "Scan":
        along, *rest = node.args
        count = len(rest) // 3
        parts = (tuple(rest[n * count : (n + 1) * count]) for n in range(3))
        return Scan(along, node.data[2], *parts)

    @property
    def axes(self) -> tuple[Node, ...]:
        return self.carries[0].args

    @property
    def first(self) -> Node:
        """The test that this is the first step."""
        return self.along.equals(self.along.extent - 1 if self.reverse else 0)

    @property
    def last(self) -> Node:
        return replace(self, reverse=not self.reverse).first

    @property
    def term(self) -> Node | None:
        """What each step adds, if this is a running sum of floats."""
        (carry, *more), step = self.carries, self.steps[0]
        if more or step.op != "add" or "float" not in step.dtype or carry not in step.args:
            return None
        other = step.args[step.args[0] is carry]
        return other if substitute(other, {carry: self.inits[0]}) is other else None

    def node(self, slot: int = 0, moment: Moment = "after") -> Node:
        args = self.along, *self.carries, *self.steps, *self.inits
        return intern(SCAN, self.carries[slot].dtype, args, (slot, moment, self.reverse))

    def unrolled(self, before: Sequence[Node]) -> list[Node]:
        """Return the steps as plain maps, given each state's value before the step."""
        known = dict(zip(self.carries, before, strict=True))
        return [substitute(step, known) for step in self.steps]


def carries(axes: Sequence[Node], dtypes: Sequence[str]) -> tuple[Node, ...]:
    return tuple(intern(CARRY, dtype, tuple(axes), slot) for slot, dtype in enumerate(dtypes))
