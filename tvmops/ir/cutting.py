"""Between stages and one graph. An analysis sees further where a reduction is in its reader."""

from dataclasses import replace

from tvmops.ir.axes import in_memory_order
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import Node, rebuilt, rewriter
from tvmops.ir.operations import CARRY, SCAN, WHOLE_STAGES, WITHIN
from tvmops.ir.scans import Scan

# A deeper expression is stored part of the way. So each reader of a long chain repeats a bounded
# share of it, and what recurses over an expression stays within Python's stack.
DEEPEST = 96


class Holder:
    """Makes stages of nodes, one for each."""

    def __init__(self, function: Function | None = None) -> None:
        self.stages: list[Stage] = []
        self._known: dict[Node, Stage] = {}
        for stage in function.stages if function else ():
            if stage.kind in ("reduce", "scan"):
                self.adopt(stage)

    def __call__(self, node: Node, label: str = "") -> Node:
        """Return a read that has the node's value."""
        if node not in self._known:
            order = Scan.of(node).axes if node.op == SCAN else in_memory_order(node.axes, node)
            self.stages.append(new_stage([a for a in order if a in node.axes], node, label))
            self._known[node] = self.stages[-1]
        return self._known[node].element

    def adopt(self, stage: Stage) -> bool:
        """Use a stage for its value from now on, if it is the first that can stand for it."""
        fits = not stage.is_result and set(stage.axes) == stage.value.axes
        return fits and self._known.setdefault(stage.value, stage) is stage


def expanded(function: Function) -> Function:
    """Put each reduction in the place of its reads at its own axes. `cut` undoes that."""
    reductions = {s.element: s.value for s in function.stages if s.kind == "reduce"}
    done: dict[Node, Node] = {}  # Stages go in order, so a read finds its reduction here.
    rewrite = rewriter(lambda node, _: done[reductions[node]] if node in reductions else None, done)
    return function.rewritten(rewrite)


def cut(function: Function) -> Function:
    """Give each reduction a stage of its own. Equal ones share it."""
    hold, stages = Holder(), []
    depths: dict[Node, int] = {}
    carried: set[Node] = set()  # What exists only inside a scan's step.
    current: Stage | None = None

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        new = rebuilt(node, args)
        depths[new] = max((depths.get(arg, 0) for arg in args), default=0) + bool(new.axes)
        if new.op == CARRY or not carried.isdisjoint(args):
            carried.add(new)
        deep = (
            depths[new] > DEEPEST and new.op not in (*WHOLE_STAGES, WITHIN) and new not in carried
        )
        if not (new.is_reduction or deep):
            return new
        if current and node is current.value and hold.adopt(own := replace(current, value=new)):
            hold.stages.append(own)
        return hold(new, current.buffer.label if current else "")

    rewrite = rewriter(rule)
    for current in function.stages:
        if (value := rewrite(current.value)) is not current.element:
            stages.append(replace(current, value=value))
    current = None
    checked = replace(function, stages=()).rewritten(rewrite)
    return checked.with_stages([*hold.stages, *stages])
