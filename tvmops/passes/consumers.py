"""Gives the readers of tables the forms that a chain takes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tvmops.ir.axes import rename
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import conjuncts, is_proportional, summed_over, unmasked, unnested
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    apply,
    axes_of,
    axis,
    identity,
    intern,
    load,
    reduce,
    select,
    substitute,
)
from tvmops.ir.indexing import canonical
from tvmops.ir.operations import NONZERO, SCATTER
from tvmops.passes.tables import Family, families, picked


def pair_gathers(found: Iterable[Family]) -> set[Node]:
    """Return the loads at an index that is computed from a pair, such as a relative bias.

    Inverting that index would read a table along its diagonals, and so store it.
    """
    return {
        read
        for family in found
        for stage in family.meanings
        for read in stage.loads
        if read.axes >= (pair := set(family.pair_of(stage))) and read.data not in family.tables
        if any(index.op != "axis" and index.axes & pair for index in read.args)
    }


def masks(found: Iterable[Family]) -> dict[Node, Node]:
    """Return the tests that mask a table along one axis of its pairs, each with the other axis.

    A gradient's sum along that one must keep the test, or its tiles could not be skipped.
    """
    tests = {}
    for family in found:
        for stage in (stage for stage in family.consumers if stage.kind == "reduce"):
            pair = set(family.pair_of(stage))
            for test in conjuncts(unmasked(stage.value.args[0], identity(stage.value).data)[0]):
                if len(others := pair - test.axes) == 1:
                    tests[test] = others.pop()
    return tests


def shaped_consumers(function: Function) -> Function:
    while True:
        found = families(function)
        changes = (step(function, f) for step in _STEPS for f in found)
        if (changed := next(filter(None, changes), None)) is None:
            return function
        function = changed


def _picks(function: Function, family: Family) -> Function | None:
    """A picked element is a sum of one term, so that it has the same bits as in its tile."""
    hold, sums = Holder(), {}
    for read in sorted(family.picks, key=lambda read: read.order):
        place = picked(family, read)
        assert place is not None
        own = axes_of(read.data.shape)
        rows = {own[n]: at for n, at in enumerate(read.args) if n != place}
        # An index such as `t + 1` is solved for its axis.
        solved = {a: canonical(row - at + a) for row, at in rows.items() for a in at.axes}
        term = select(
            own[place].equals(rename(read.args[place], solved)), load(read.data, own, read.dtype), 0
        )
        sums[read] = rename(hold(reduce("sum", term, own[place]), "picked"), rows)
    stages = (replace(stage, value=substitute(stage.value, sums)) for stage in function.stages)
    return function.with_stages([*hold.stages, *stages]) if sums else None


def _reads(function: Function) -> dict[Buffer, list[tuple[Stage, Node]]]:
    found = defaultdict(list)
    for stage in function.stages:
        for read in stage.loads:
            found[read.data.memory].append((stage, read))
    return found


def _absorbed(function: Function, family: Family) -> Function | None:
    """Take a sum over the batch, which leaves all the pairs, into a sum or scatter that follows."""
    reads = _reads(function)
    for inner in (stage for stage in family.consumers if stage.value.op == "sum"):
        if not set(family.pair_of(inner)) <= set(inner.axes):
            continue
        for outer, read in reads[inner.buffer]:
            if outer.value.op not in ("sum", SCATTER) or Counter(read.args) != Counter(outer.loops):
                continue
            body, own = (
                (outer.value.args[0], ()) if outer.kind == "scatter" else unnested(outer.value)
            )
            body = substitute(body, {apply(NONZERO, read): TRUE})  # Each term has its own test.
            if not is_proportional(body, read):
                continue
            (term, summed), loops = unnested(inner.value), list(outer.loops)
            for old in summed:
                loops.append(axis(old.extent, loops))
            new = tuple(loops[len(outer.loops) :])
            meanings = dict(zip(inner.loops, (*read.args, *new), strict=True))
            term = substitute(body, {read: rename(term, meanings)})
            if outer.kind == "scatter":
                value = substitute(outer.value, {outer.value.args[0]: term})
                joined = Stage(outer.buffer, (*new, *outer.axes), value)
            else:
                joined = replace(outer, value=summed_over(term, (*own, *new)))
            if not set(family.pair_of(inner)) <= {a for a in meanings if meanings[a] in own}:
                return function.with_stages(joined if s is outer else s for s in function.stages)
    return None


def _in_order(function: Function, family: Family) -> Function | None:
    """Lay a consumer out as the table is, with its width last. So too a reduction of it."""
    reads = _reads(function)
    for stage in (stage for stage in family.consumers if stage.kind == "reduce"):
        order = {
            own: (*family.pairs.axes, meant).index(meant)
            for own, meant in family.meanings[stage].items()
        }
        wanted = {stage: sorted(stage.axes, key=order.__getitem__)}
        for reader, read in reads[stage.buffer]:
            follows = reader.kind == "reduce" and reader not in family.meanings
            if follows and read.args[-1] in reader.axes and len(reader.loads) == 1:
                wanted[reader] = sorted(reader.axes, key=lambda own: own is read.args[-1])
        for own, axes in wanted.items():
            if not own.is_result and axes[-1] is not own.axes[-1]:
                moved, places = (
                    new_stage(axes, own.value, own.buffer.label),
                    [*map(own.axes.index, axes)],
                )
                new = {
                    r: load(moved.buffer, (r.args[p] for p in places), r.dtype)
                    for _, r in reads[own.buffer]
                }
                stages = (replace(s, value=substitute(s.value, new)) for s in function.stages)
                return function.with_stages([moved, *stages])
    return None


def _as_scatters(function: Function, family: Family) -> Function | None:
    """A consumer that keeps all the pairs adds its terms into zeros."""
    for stage in family.consumers:
        if stage.kind != "scatter" and set(family.pair_of(stage)) <= set(stage.axes):
            term, summed = unnested(stage.value)
            buffer = Buffer("stage", term.dtype, stage.buffer.shape, temporary=True)
            value = intern(SCATTER, term.dtype, (term, *stage.axes))
            new = Stage(buffer if stage.is_result else stage.buffer, (*summed, *stage.axes), value)
            copies = [replace(stage, value=load(buffer, stage.axes))] * stage.is_result
            stages = ([new, *copies] if other is stage else [other] for other in function.stages)
            return function.with_stages(itertools.chain(*stages))
    return None


_STEPS = _picks, _absorbed, _as_scatters, _in_order
