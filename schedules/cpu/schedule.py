"""What a CPU rule is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tvmops.ir.graph import Node, const
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import MatrixUnit

Body = Callable[[CpuEmitter, Node], None]  # Emits the task of that number.


@dataclass(frozen=True)
class Machine:
    """The lanes of the compute type in a vector, and the vectors that a long loop takes at once."""

    lanes: int
    unroll: int
    registers: int = 16
    matrix_unit: type[MatrixUnit] | None = None  # One that the processor may turn out to have.

    def tuned(self, knobs: Mapping[str, int]) -> "Machine":
        lanes = max(self.lanes >> knobs.get("halved", 0), 2)
        return replace(self, lanes=lanes, unroll=knobs.get("unroll", self.unroll))


@dataclass(frozen=True, eq=False)
class Step:
    """Independent tasks for threads to share. `elements` says how many threads are worthwhile.

    The order of a sum must not depend on the number of threads: that keeps the bits the same.
    Steps with the same body share its code, and differ in their `phase`. Each of its `rounds`
    waits for the one before, and numbers its tasks on from there.
    """

    tasks: Node
    elements: Node
    body: Body
    phase: int = 0
    rounds: Node = field(default_factory=lambda: const(1))
