"""Inlines each map, unless its copies would cost more than storing it. No reduction is copied."""

from collections import defaultdict
from dataclasses import replace

from tvmops.ir.axes import rename
from tvmops.ir.cutting import cut
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import TRUE, Buffer, Node, axis, in_range, intern, loads, rebuilt, reduce, walk
from tvmops.ir.indexing import canonical, digits
from tvmops.ir.operations import OPERATIONS, WITHIN
from tvmops.ir.ranges import impossible

# Writing an element and reading it back takes about as long as this many instructions.
STORING_COST = 24


def inlined(function: Function, marks: bool = False) -> Function:
    """With `marks`, an index that may leave an inlined stage is kept for the bounds pass.

    A reshape that splits an axis stays at first, so that the reductions behind it take its axes.
    """
    function = cut(function)
    if reshapes := {stage.buffer for stage in function.stages if _splits(stage)}:
        function = _inlined(function, marks, reshapes)
    return _inlined(function, marks, set())


def _splits(stage: Stage) -> bool:
    read = stage.value
    if stage.is_result or read.op != "load" or not read.data.temporary:
        return False
    return any(
        len(digits(*each) or ()) > 1 for each in zip(read.args, read.data.shape, strict=True)
    )


def _inlined(function: Function, marks: bool, pinned: set[Buffer]) -> Function:
    """Readers are decided first, so that each stage knows all the places at which it is read."""
    pinned = pinned | {buffer for custom in function.custom_gradients for buffer in custom.buffers}
    pinned |= {
        read.data for check in function.checks for read in loads([check.bad, check.position])
    }
    reads: dict[Buffer, dict[Node, None]] = defaultdict(dict)
    meanings: dict[Node, Node] = {}
    kept = []
    for stage in reversed(function.stages):
        places, free = list(reads[stage.buffer]), not (stage.is_result or stage.buffer in pinned)
        if free and stage.kind == "map" and (len(places) - 1) * _cost(stage) <= STORING_COST:
            values = [_instance(stage, read, marks) for read in places]
            meanings |= zip(places, values, strict=True)
        else:
            if free and len(places) == 1 and (moved := _moved(stage, places[0])):
                stage, meanings[places[0]] = moved, moved.element
            kept.append(stage)
            values = [stage.value]
        for read in loads(values):
            reads[read.data][read] = None
    done: dict[Node, Node] = {}
    stages = (
        replace(stage, value=_resolved(stage.value, meanings, done)) for stage in reversed(kept)
    )
    return cut(replace(function, stages=tuple(stages)))


def _cost(stage: Stage) -> int:
    return sum(OPERATIONS[node.op].cost for node in walk([stage.value]) if node.axes)


def _instance(stage: Stage, read: Node, marks: bool) -> Node:
    value = rename(stage.value, dict(zip(stage.axes, read.args, strict=True)))
    for index, size in zip(read.args, stage.buffer.shape, strict=True):
        if marks and (inside := in_range(index, size)) is not TRUE and not impossible(~inside):
            value = intern(WITHIN, value.dtype, (value, index, size), stage.buffer.label)
    return value


def _moved(stage: Stage, read: Node) -> Stage | None:
    """Return a reduction over its one reader's axes, if those count through its own."""
    found = [digits(index, size) for index, size in zip(read.args, stage.buffer.shape, strict=True)]
    axes = [own for each in found for own in each or ()]
    if (
        stage.kind != "reduce"
        or read is stage.element
        or None in found
        or len(set(axes)) < len(axes)
    ):
        return None
    body, old = stage.value.args
    new = axis(old.extent, axes)
    body = rename(body, {**dict(zip(stage.axes, read.args, strict=True)), old: new})
    return new_stage(axes, reduce(stage.value.op, body, new), stage.buffer.label)


def _resolved(root: Node, meanings: dict[Node, Node], done: dict[Node, Node]) -> Node:
    """Put its meaning in the place of each read, and of the reads within that."""
    pending = [root]
    while pending:
        node = pending.pop()
        parts = (meanings[node],) if node in meanings else node.args
        if missing := [part for part in parts if part not in done]:
            pending += [node, *missing]
        elif node in meanings:
            done[node] = done[parts[0]]
        elif node not in done:
            args = tuple(done[arg] for arg in parts)
            done[node] = rebuilt(node, tuple(map(canonical, args)) if node.op == "load" else args)
    return done[root]
