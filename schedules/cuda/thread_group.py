"""The threads of a block that share one row."""

from dataclasses import dataclass

from tvmops.ir.graph import Node, const
from tvmops.ir.operations import MONOIDS
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter, on_host


@dataclass(frozen=True)
class ThreadGroup:
    """`size` neighbouring threads, with `per_block` such teams. Both are powers of two."""

    size: Node
    per_block: Node

    @property
    def threads(self) -> Node:
        return self.size * self.per_block

    @property
    def number(self) -> Node:
        """Which of its block's teams a thread is in."""
        return THREAD // on_host(self.size)

    @property
    def lane(self) -> Node:
        """Which of its team's threads a thread is."""
        return THREAD & (on_host(self.size) - 1)

    def reduce(self, emit: CudaEmitter, reduction: Node, value: Node) -> Node:
        """Give each thread the result over its team. Every thread of the block must come here."""
        if self.size is const(1):
            return value
        name, count = self._primitive()
        step = MONOIDS[reduction.op].combine.title()
        return emit.ask(f"{name}<tvmops::{step}>", value.dtype, value, on_host(count))

    def _primitive(self) -> tuple[str, Node]:
        return "over_team", self.size


class InterleavedThreadGroup(ThreadGroup):
    """A team whose threads' neighbours are in other teams, as neighbours in memory are."""

    @property
    def number(self) -> Node:
        return THREAD & (on_host(self.per_block) - 1)

    @property
    def lane(self) -> Node:
        return THREAD // on_host(self.per_block)

    def _primitive(self) -> tuple[str, Node]:
        return "over_interleaved_team", self.per_block


ALONE = ThreadGroup(const(1), const(1))


def over_lanes(emit: CudaEmitter, op: str, value: Node, lanes: int, apart: int = 1) -> Node:
    """Reduce over every `apart`-th lane, in each run of `lanes`."""
    name = f"over_lanes<tvmops::{MONOIDS[op].combine.title()}>"
    return emit.ask(name, value.dtype, value, const(lanes), const(apart))
