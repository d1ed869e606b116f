"""The gradient of a recurrence, which is a recurrence the other way."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tvmops.ir.cutting import Holder
from tvmops.ir.graph import Node, apply, const, select, walk
from tvmops.ir.operations import STOP
from tvmops.ir.scans import Scan, carries
from tvmops.transforms.adjoint import Adjoint, added

# From a node and its adjoint, to the adjoints of those of its operands that are in a set.
Backward = Callable[[Node, Adjoint, set[Node]], Iterator[tuple[Node, Adjoint]]]


class Unrolled:
    """A scan's steps as maps of its stored states. Reverse mode passes through those as usual."""

    def __init__(self, scan: Scan, hold: Holder) -> None:
        self._scan, self._hold = scan, hold
        self._floats = [slot for slot, state in enumerate(scan.carries) if "float" in state.dtype]
        self._before = [
            hold(scan.node(slot, "before"), "state") for slot in range(len(scan.carries))
        ]
        for slot in self._floats:
            stored, init = apply(STOP, self._before[slot]), scan.inits[slot]
            self._before[slot] = stored if init.op == "const" else select(scan.first, init, stored)
        self.steps = scan.unrolled(self._before)

    def adjoints(self, given: Sequence[Node], backward: Backward) -> Iterator[tuple[Node, Adjoint]]:
        """Yield each step's adjoint: what is `given` for its state, plus what later steps add."""
        scan, floats = self._scan, self._floats
        later = carries(scan.axes, [scan.carries[slot].dtype for slot in floats])
        arriving: dict[Node, list[Adjoint]] = defaultdict(list)
        for slot, carry in zip(floats, later, strict=True):
            arriving[self.steps[slot]].append(Adjoint.of_total(given[slot] + carry))
        before = [self._before[slot] for slot in floats]
        nodes, carried = walk(self.steps, before), set(before)
        for node in nodes:
            if "float" in node.dtype and not carried.isdisjoint(node.args):
                carried.add(node)
        for node in reversed(nodes):
            if node in carried and arriving[node]:
                for operand, part in backward(node, added(arriving.pop(node), node.dtype), carried):
                    arriving[operand].append(part)
        zeros = tuple(const(0, state.dtype) for state in before)
        steps = (
            added(arriving[state], state.dtype).value(state.dtype) if arriving[state] else zero
            for state, zero in zip(before, zeros, strict=True)
        )
        back = Scan(scan.along, not scan.reverse, later, tuple(steps), zeros)
        for place, slot in enumerate(floats):
            yield (
                self.steps[slot],
                Adjoint.of_total(given[slot] + self._hold(back.node(place, "before"), "d_state")),
            )
