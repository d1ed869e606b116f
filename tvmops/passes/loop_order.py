"""Tells from a stage's loads which way its loops should run."""

from collections.abc import Container

from tvmops.ir.factors import is_product, spans
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Node
from tvmops.ir.nest import NestKind


class LoopOrder:
    """`kinds` has the nest that each stage needs.

    `along_rows` are the reductions that run along the rows of an array. Their results are smaller
    than that array, so they can always be stored.
    """

    def __init__(self, function: Function, consumers: Container[Stage] = ()) -> None:
        self.kinds: dict[Stage, NestKind] = {}
        self.along_rows: set[Stage] = set()
        self.products: set[Stage] = set()
        unbounded = set()  # Such as a maximum over pairs, which may be larger than any input.
        for stage in function.stages:
            self.kinds[stage] = "loops" if stage.kind in ("map", "reduce") else stage.kind
            if stage in consumers:
                self.kinds[stage] = "chain"
            if stage.kind != "reduce" or stage in consumers:
                continue
            along, loops = stage.loops[-1], frozenset(stage.loops)
            whole = [n for n in stage.loads if n.data.memory not in unbounded and spans(n, loops)]
            if not stage.axes:
                self.kinds[stage] = "totals"
            elif is_product(stage.value):
                self.kinds[stage] = "product"
                self.products.add(stage)
            elif not whole and len(stage.axes) > 1:
                unbounded.add(stage.buffer.memory)
            elif whole and all(_leading(read) == {along} for read in whole):
                self.kinds[stage] = "columns"
            elif any(read.args[-1].axes == {along} for read in whole):
                self.along_rows.add(stage)

    def loops(self, stage: Stage) -> tuple[Node, ...]:
        """Return a stage's loops, the outermost first."""
        return (stage.loops[-1], *stage.axes) if self.kinds[stage] == "columns" else stage.loops


def _leading(read: Node) -> frozenset[Node]:
    return next(index.axes for index in read.args if index.axes)
