"""Cuts a long axis into pieces of a fixed size, so that many tasks can share it."""

from dataclasses import dataclass

from tvmops.ir.graph import Node, axis, const, minimum
from tvmops.ir.nest import Store, temporary
from tvmops.schedules.emitter import Emitter


@dataclass(frozen=True)
class Pieces:
    """`count` pieces of `size` points along the last of `axes`. An axis before it is the rows."""

    axes: tuple[Node, ...]
    size: int
    count: Node

    @property
    def piece(self) -> Node:
        """The axis that runs over one row's pieces."""
        return axis(self.count, self.axes)

    @property
    def rows(self) -> Node:
        return self.axes[0].extent if len(self.axes) > 1 else const(1)

    @property
    def tasks(self) -> Node:
        return self.rows * self.count

    def part(self, reduction: Node) -> Store:
        """Return the store of each piece's own share of a reduction."""
        return temporary("parts", (*self.axes[:-1], self.piece), reduction)

    def enter_row(self, emit: Emitter, number: Node) -> None:
        for row in self.axes[:-1]:
            emit.assume_flat_rows()
            emit.bind(row, number)

    def enter(self, emit: Emitter, task: Node) -> tuple[Node, Node]:
        """Go to a task's row and piece, and return the piece's bounds."""
        self.enter_row(emit, task // self.count)
        emit.bind(self.piece, task % self.count)
        begin = self.piece * self.size
        return begin, minimum(begin + self.size, self.axes[-1].extent)
