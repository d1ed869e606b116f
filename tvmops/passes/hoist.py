"""Loop-invariant code motion between stages: what a loop would repeat becomes a stage."""

from dataclasses import replace

from tvmops.ir.cutting import Holder
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Node, loads, substitute, walk
from tvmops.ir.operations import OPERATIONS
from tvmops.passes.loop_order import LoopOrder
from tvmops.passes.tables import members

_DEAR = OPERATIONS["exp"].cost


def hoisted(function: Function) -> Function:
    """An emitter moves a value out of inner loops by itself, but not out of outer ones."""
    order, hold = LoopOrder(function), Holder()

    def is_repeated(node: Node, stage: Stage) -> bool:
        """Such as a table of cosines under a loop over the batch."""
        outer = set(order.loops(stage)[: len(node.axes)])
        small = stage.kind == "map" or len(node.axes) == 1
        dear = (OPERATIONS[inner.op].cost >= _DEAR for inner in walk([node]))
        return small and node.axes != outer and any(dear)

    def is_of_a_row(node: Node, stage: Stage) -> bool:
        """Such as a row's loss in their sum. The row's own nest has all that it needs at hand."""
        if order.kinds[stage] not in ("totals", "columns") or node.axes != {stage.loops[-1]}:
            return False
        for read in loads([node]):
            source = function.definitions.get(read.data.memory)
            if source and source.kind == "reduce" and order.kinds[source] == "loops":
                return read is not node and read.axes == node.axes
            if read.data.reusable and len(read.args) > 1 and stage.value.op == "sum":
                return True  # A result may be written over it before the sum is taken.
        return False

    def rewritten(stage: Stage) -> Stage:
        parents = [node for node in walk([stage.value]) if node.op != "load"]
        edges = (arg for node in parents for arg in node.args if arg.axes != node.axes)
        parts = [node for node in dict.fromkeys([stage.value, *edges]) if node.axes and node.args]
        wanted = (
            n
            for n in parts
            if not n.is_reduction and (is_repeated(n, stage) or is_of_a_row(n, stage))
        )
        return replace(stage, value=substitute(stage.value, {node: hold(node) for node in wanted}))

    fixed = members(function)
    stages = [
        s if s.kind not in ("map", "reduce") or s.buffer in fixed else rewritten(s)
        for s in function.stages
    ]
    return function.with_stages([*stages, *hold.stages])
