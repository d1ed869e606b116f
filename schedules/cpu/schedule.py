"""What a CPU rule is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tvmops.ir.graph import Node
from tvmops.schedules.cpu.emitter import CpuEmitter


@dataclass(frozen=True)
class Machine:
    """The lanes of the compute type in a vector, and the vectors that a long loop takes at once."""

    lanes: int
    unroll: int

    def tuned(self, knobs: Mapping[str, int]) -> "Machine":
        return Machine(
            max(self.lanes >> knobs.get("halved", 0), 2), knobs.get("unroll", self.unroll)
        )


@dataclass(frozen=True, eq=False)
class Step:
    """Independent tasks for threads to share. `elements` says how many threads are worthwhile.

    What a task does must not depend on the number of threads: that keeps the bits the same.
    """

    tasks: Node
    elements: Node
    body: Callable[[CpuEmitter, Node], None]
