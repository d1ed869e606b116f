"""Splits an axis of packed heads, so that a reduction reads a table at its own axes."""

from dataclasses import replace

from tvmops.ir.axes import rename
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import Node, apply, axis, load, loads, maximum, reduce, select
from tvmops.passes.inline import inlined
from tvmops.passes.tables import pairs_of


def with_split_axes(function: Function) -> Function:
    """`sum(p[c // d, i, j] * v[j, c])` becomes a stage over heads and widths, and a reshape."""
    found = [_split(function, stage) for stage in function.stages]
    if all(len(stages) == 1 for stages in found):
        return function
    return with_split_axes(inlined(function.with_stages(s for own in found for s in own)))


def _split(function: Function, stage: Stage) -> list[Stage]:
    for read in stage.loads if stage.kind == "reduce" else ():
        table = function.definitions.get(read.data)
        if not table or not (pairs := pairs_of(table)) or stage.loops[-1] not in read.args:
            continue
        for place, index in enumerate(read.args):
            packed = index.op == "floordiv" and index.args[0] in stage.axes
            if packed and table.axes[place] in pairs.batch and not index.args[1].axes:
                others = (at for at in read.args if at is not index)
                if not loads([index]) and not any(index.args[0] in at.axes for at in others):
                    return _over_both(stage, index, read.data.shape[place])
    return [stage]


def _over_both(stage: Stage, quotient: Node, count: Node) -> list[Stage]:
    (own, by), (term, along) = quotient.args, stage.value.args
    run = by if by.op == "const" and by.data > 0 else select(by > 0, by, maximum(own.extent, 1))
    outer = axis(count, stage.loops)
    inner = axis(run, [*stage.loops, outer])
    meanings = {quotient: outer, own: outer * run + inner}
    indices = {outer: apply("floordiv", own, run), inner: apply("floormod", own, run)}
    axes = [outer, *(inner if a is own else a for a in stage.axes)]
    both = new_stage(
        axes, reduce(stage.value.op, rename(term, meanings), along), stage.buffer.label
    )
    return [both, replace(stage, value=load(both.buffer, (indices.get(a, a) for a in axes)))]
