"""Merges the pass that finds a row's maximum with the pass that sums over the gaps below it.

That saves one read of a row that does not stay on the chip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Node, walk
from tvmops.passes.online import Corrections, corrections
from tvmops.schedules.rows import reduction_groups


@dataclass(frozen=True)
class Group:
    """Reductions that share one pass. The `online` ones depend on `peak`, one of the rest."""

    plain: Sequence[Node]
    peak: Node | None = None
    online: Corrections | None = None

    @property
    def dependent(self) -> list[Node]:
        return list(self.online.moved) if self.online else []

    @property
    def reductions(self) -> list[Node]:
        return [*self.plain, *self.dependent]

    def corrected(self, sums: Mapping[Node, Node], old: Node, new: Node) -> dict[Node, Node]:
        """Return the dependent sums below the peak `new`, given all the sums below `old`."""
        assert self.peak is not None and self.online
        return self.online.corrected(sums, {self.peak: old}, {self.peak: new})


def groups(nodes: Sequence[Node]) -> list[Group]:
    """Return a row's passes in order, with two merged wherever the formula allows."""
    result: list[Group] = []
    for group in reduction_groups(nodes):
        merged = _merged(result[-1].plain, group) if result and result[-1].peak is None else None
        result[len(result) - bool(merged) :] = [merged or Group(group)]
    return result


def _merged(first: Sequence[Node], second: Sequence[Node]) -> Group | None:
    needed = [node for node in walk(r.args[0] for r in second) if node in first]
    if len(needed) != 1 or (online := corrections(needed, second)) is None:
        return None
    return Group(list(dict.fromkeys([*first, *online.plain])), needed[0], online)
