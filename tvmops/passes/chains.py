"""Puts each table inside its consumers, and says which of those share one pass over the tiles.

Such a pass is a chain. It reduces along the inner axis, and may add sums along the outer one
into memory on its way, as attention's backward pass does for the keys.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tvmops.ir.axes import rename
from tvmops.ir.factors import factors, summed_over, unnested
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Node, axis, intern, loads, reduce, rewriter, substitute
from tvmops.ir.nest import TABLE, Pairs
from tvmops.passes.online import corrections
from tvmops.passes.tables import Family


def chained(function: Function, found: Iterable[Family]) -> tuple[Function, dict[Stage, Family]]:
    """Return the function with no stage for a table, and its consumers, on their family's axes."""
    new = {stage: (_consumer(stage, f), f) for f in found for stage in f.consumers}
    stages = (new[stage][0] if stage in new else stage for stage in function.stages)
    return function.with_stages(stages), dict(new.values())


def _consumer(stage: Stage, family: Family) -> Stage:
    meanings = family.meanings[stage]

    def rule(read: Node, _: tuple[Node, ...]) -> Node | None:
        table = family.tables.get(read.data) if read.op == "load" else None
        if table is None:
            return None
        own = dict(zip(table.axes, read.args, strict=True))
        if table.kind == "map":
            return whole(rename(table.value, own))
        term, old = table.value.args
        along = axis(old.extent, family.pairs.axes)
        value = reduce(table.value.op, rename(term, own | {old: along}), along)
        return intern(TABLE, value.dtype, (value,))

    whole: Callable[[Node], Node] = rewriter(rule)
    axes = tuple(meanings[own] for own in stage.axes)
    if stage.kind == "scatter":
        return Stage(stage.buffer, axes, whole(rename(stage.value, meanings)))
    term, summed = parts_of(stage.value)
    term, summed = whole(rename(term, meanings)), tuple(meanings[own] for own in summed)
    is_sum = stage.value.op == "sum"
    value = summed_over(term, summed) if is_sum else reduce(stage.value.op, term, *summed)
    return Stage(stage.buffer, axes, value)


def parts_of(value: Node) -> tuple[Node, tuple[Node, ...]]:
    """Return the term of a consumer's reduction or scatter, and the axes that it reduces."""
    if value.op == "sum":
        return unnested(value)
    return value.args[0], value.args[1:] if value.is_reduction else ()


def width_of(axes: Iterable[Node], pairs: Pairs) -> Node | None:
    return next((own for own in axes if own not in pairs.axes), None)


def adds(value: Node, pairs: Pairs) -> bool:
    """Tell whether a chain adds a consumer's terms into zeros in memory, a block at a time."""
    return parts_of(value)[1] != (pairs.inner,)


def is_matrix_product(value: Node, kept: Node, width: Node | None) -> bool:
    """Tell whether each of a sum's factors goes either with the table or with the width."""
    apart = (not {kept, width} <= factor.axes for factor in factors(unnested(value)[0]))
    return value.op == "sum" and "float" in value.dtype and all(apart)


def one_pass(
    ready: Sequence[Stage], waiting: Mapping[Stage, Sequence[Stage]], pairs: Pairs
) -> tuple[list[Stage], Pairs]:
    """Return the consumers to compute next, and which way round. `waiting` has what others await.

    A scatter has a pass of its own, since it may leave little for threads to share.
    """
    reductions = [stage for stage in ready if stage.kind == "reduce"]
    if not reductions:
        return [ready[0]], pairs

    def way(stage: Stage) -> Pairs:
        return pairs if pairs.outer in stage.axes else pairs.swapped

    def crosses(stage: Stage) -> bool:
        return is_matrix_product(stage.value, way(stage).outer, width_of(stage.axes, pairs))

    chosen = way(min(reductions, key=lambda stage: (crosses(stage), way(stage) != pairs)))
    group = [stage for stage in reductions if way(stage) == chosen or crosses(stage)]
    peaks = [s for s in group if s.value.op == "amax" and width_of(s.axes, pairs) is None]
    for stage, awaited in waiting.items():
        if set(awaited) <= set(peaks) and not adds(stage.value, chosen):
            group += [stage] * _goes_online(stage, awaited, chosen)
    return group, chosen


def _goes_online(stage: Stage, peaks: Sequence[Stage], pairs: Pairs) -> bool:
    total = substitute(stage.value, {peak.element: peak.value for peak in peaks})
    if not {read.data for read in loads([total])}.isdisjoint(peak.buffer for peak in peaks):
        return False
    found = corrections([peak.value for peak in peaks], [total])
    return found is not None and (width_of(stage.axes, pairs) is None or found.scales(total))
