"""Gives each product the form that rules tile: one stage, with all its sums around one term."""

from collections import defaultdict
from dataclasses import replace

from tvmops.ir.axes import rename
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import (
    factors,
    is_for_zero,
    is_product,
    is_proportional,
    parted,
    sides,
    spans,
    summed_over,
    unnested,
)
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    apply,
    axis,
    loads,
    select,
    substitute,
)
from tvmops.ir.operations import NONZERO
from tvmops.runtime.dtypes import BOOL


def gathered_products(function: Function) -> Function:
    """A sum over several axes is a chain of stages, whose partial sums would be huge to store."""
    reads: dict[Buffer, list[Node]] = defaultdict(list)
    for stage in function.stages:
        for read in stage.loads:
            reads[read.data.memory].append(read)
    stages: dict[Buffer, Stage] = {}
    for stage in function.stages:
        for read in stage.loads if stage.value.op == "sum" and stage.axes else ():
            inner = stages.get(read.data)
            if inner and len(reads[read.data]) == 1 and (joined := _joined(stage, read, inner)):
                stage = joined
                break
        stages[stage.buffer] = stage
    hold = Holder()
    whole = function.with_stages(stages.values()).stages
    apart = [_factored(stage, hold) or _distributed(stage, hold) for stage in whole]
    return function.with_stages([*apart, *hold.stages])


def _joined(outer: Stage, read: Node, inner: Stage) -> Stage | None:
    """Take the sums of a product into those of its reader, if that adds no work."""
    loops = [a for a in outer.loops if not is_for_zero(a)]
    if not is_product(inner.value) or len(inner.axes) < len(loops):
        return None
    body, along = outer.value.args
    body = substitute(body, {apply(NONZERO, read): TRUE})  # Each term has its own test.
    if read.axes != set(outer.loops) or not is_proportional(body, read):
        return None
    term, summed = unnested(inner.value)
    varying, constant, _ = parted(term, frozenset(summed))
    # If a factor that leaves the sum is as large as the result, it does no harm to store that.
    small = any(spans(factor, frozenset(inner.axes)) for factor in loads([constant]))
    was_tiled, loops = sides(varying if small else term, inner.axes), list(outer.loops)
    for old in summed:
        loops.append(axis(old.extent, loops))
    new = loops[len(outer.loops) :]
    meanings = dict(zip(inner.loops, (*read.args, *new), strict=True))
    term = substitute(body, {read: rename(term, meanings)})
    if was_tiled and not sides(parted(term, frozenset((along, *new)))[0], outer.axes):
        return None
    return replace(outer, value=summed_over(term, (along, *new)))


def _factored(stage: Stage, hold: Holder) -> Stage | None:
    """Take out of a sum what does not vary along it, if that leaves two sides."""
    term, summed = unnested(stage.value)
    if not is_product(stage.value) or sides(term, stage.axes):
        return None
    varying, constant, counts = parted(term, frozenset(summed))
    if not sides(varying, stage.axes):
        return None
    total = hold(summed_over(varying, summed))
    # A sum of no terms is 0, even beside an infinite factor.
    if any(factor.dtype == BOOL for factor in factors(varying)):
        counts &= apply(NONZERO, total)
    for along in summed:
        counts &= along.extent > 0
    return replace(stage, value=select(counts, total * constant, 0))


def _distributed(stage: Stage, hold: Holder) -> Stage:
    """Make a sum of `a * b + c * d` two products."""
    term, summed = unnested(stage.value)

    def apart(node: Node) -> Node | None:
        if node.axes >= set(summed) and sides(node, stage.axes):
            return summed_over(node, summed)
        parts = [apart(arg) for arg in node.args] if node.op in ("add", "sub") else [None]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        return apply(node.op, *(hold(part) if part.op == "sum" else part for part in known))

    value = apart(term) if is_product(stage.value) else None
    return stage if value is None else replace(stage, value=value)
