"""What both targets' rules for a scan share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Node, cast, walk
from tvmops.ir.nest import Nest, Store
from tvmops.ir.operations import SCAN
from tvmops.ir.scans import Scan
from tvmops.schedules.emitter import Emitter


@dataclass(frozen=True)
class ScanNest:
    """`moments` are the nodes by which the stores read the scan."""

    scan: Scan
    moments: Sequence[Node]
    stores: Sequence[Store]

    @staticmethod
    def of(nest: Nest) -> "ScanNest":
        moments = [node for node in walk(nest.values) if node.op == SCAN]
        return ScanNest(Scan.of(moments[0]), moments, nest.stores)

    @property
    def others(self) -> list[Node]:
        return [axis for axis in self.scan.axes if axis is not self.scan.along]

    @property
    def firsts(self) -> list[Node]:
        """The first states. A running sum's is float64, so that its error does not grow."""
        inits = self.scan.inits
        return list(inits) if self.scan.term is None else [cast(inits[0], "float64")]

    def go_to(self, emit: Emitter, turn: Node) -> None:
        along = self.scan.along
        emit.bind(along, along.extent - 1 - turn if self.scan.reverse else turn)

    def step(self, emit: Emitter, old: Sequence[Node]) -> list[Node]:
        """Write the stores at the current point, and return the new states."""
        scan = self.scan
        emit.bind_all({x: cast(value, x.dtype) for x, value in zip(scan.carries, old, strict=True)})
        new = list(scan.steps) if scan.term is None else [old[0] + cast(scan.term, "float64")]
        for value in new:  # Now, since a store may overwrite an input.
            emit.value(value)
        self.store(emit, {"before": old, "after": new})
        return new

    def store(self, emit: Emitter, values: Mapping[str, Sequence[Node]]) -> None:
        for node in self.moments:
            slot, moment, _ = node.data
            if moment in values:
                emit.bind(node, cast(values[moment][slot], node.dtype))
        final = "final" in values
        emit.store(*(s for s in self.stores if (self.scan.along not in s.axes) == final))
