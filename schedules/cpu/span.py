"""Which points of an axis a vector holds."""

from dataclasses import dataclass

from tvmops.ir.graph import TRUE, Node, cast
from tvmops.schedules.emitter import iota


@dataclass(frozen=True)
class Span:
    """The points of an axis that the lanes of a vector hold.

    The last vector along an axis steps back so as to end with it. Its first `stale` lanes have
    been done already, and must be neither counted nor written again. Or else it stays, and has
    points in only its first `count` lanes.
    """

    axis: Node
    start: Node
    lanes: int
    stale: Node | None = None
    count: Node | None = None

    @property
    def lane(self) -> Node:
        """An index that runs from 0 across the lanes."""
        return iota(self.lanes)

    def fresh(self) -> Node:
        if self.count is not None:
            return iota(self.lanes, "int32") < cast(self.count, "int32")
        if self.stale is None:
            return TRUE
        return iota(self.lanes, "int32") >= cast(self.stale, "int32")
