"""Finds the tables: products with a value for each pair of rows, which need never be stored.

Attention's scores and a head's logits are tables. One can be worked out a tile at a time if each
of its readers reduces it, or is a map of it that is a table too. Those readers are its consumers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tvmops.ir.axes import either
from tvmops.ir.factors import sides, spans
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import FALSE, TRUE, Buffer, Node, axis, walk
from tvmops.ir.indexing import has_unit_step
from tvmops.ir.nest import Pairs
from tvmops.ir.operations import OPERATIONS
from tvmops.runtime.signature import GRADIENT

# Consumers that wait for each other each work the table out again. An iteration stores it instead.
MOST_CONSUMERS = 32
# A layer has at most this many outputs for each input. They are then of the order of its input.
WIDEST_LAYER = 8

Meanings = Mapping[Node, Node]


@dataclass
class Family:
    """Tables over the same pairs, and their consumers. Each has its axes' `meanings` in `pairs`.

    A consumer may have one more axis, its width. `picks` read one element in each row of a table.
    """

    root: Stage
    pairs: Pairs
    tables: dict[Buffer, Stage] = field(default_factory=dict)
    consumers: list[Stage] = field(default_factory=list)
    meanings: dict[Stage, Meanings] = field(default_factory=dict)
    picks: set[Node] = field(default_factory=set)

    def pair_of(self, stage: Stage) -> tuple[Node, Node]:
        """Return the stage's own two axes that run over the pairs."""
        own = {meant: along for along, meant in self.meanings[stage].items()}
        return own[self.pairs.outer], own[self.pairs.inner]

    def reads(self, root: Node) -> bool:
        return any(node.op == "load" and node.data in self.tables for node in walk([root]))


def families(function: Function) -> list[Family]:
    """Return the families, which share no stage. Each grows from a product of the forward pass."""
    others = (stage for stage in function.stages if not stage.buffer.name.startswith(GRADIENT))
    roots = [(s, pairs) for s in function.with_stages(others).stages if (pairs := pairs_of(s))]
    grown = [
        family
        for root, pairs in roots
        if (family := _grown(function, root, pairs, True) or _grown(function, root, pairs, False))
    ]
    found: list[Family] = []
    for family in sorted(grown, key=_likelihood, reverse=True):
        if all(other.meanings.keys().isdisjoint(family.meanings) for other in found):
            found.append(family)
    return found


def unstored(function: Function) -> list[tuple[Node, list[Family]]]:
    """Return the families that become chains, under each of some exclusive tests of the sizes."""
    found = families(function)
    sizes = {family.root: small for family in found if (small := _is_a_layer(family)) is not FALSE}
    if not sizes:
        return [(TRUE, found)]
    stored = ~either(~small for small in sizes.values())
    return [(stored, [family for family in found if family.root not in sizes]), (~stored, found)]


def members(function: Function) -> set[Buffer]:
    """Return the tables and consumers, whose loops no other pass may change."""
    return {stage.buffer for family in families(function) for stage in family.meanings}


def pairs_of(stage: Stage) -> Pairs | None:
    """Return the axes of a reduction over the features of two arrays' rows."""
    if not _is_plain_reduction(stage):
        return None
    along = stage.loops[-1]
    reads = [read for read in stage.loads if along in read.axes]
    sets = {read.axes - {along} for read in reads}
    widest = [axes for axes in sets if not any(axes < other for other in sets)]
    if len(widest) != 2 or widest[0] | widest[1] != set(stage.axes):
        return None
    if not (all(spans(r, r.axes) for r in reads) and any(along in r.args[-1].axes for r in reads)):
        return None
    own = (max(a - b, key=stage.axes.index) for a, b in (widest, widest[::-1]))
    outer, inner = sorted(own, key=stage.axes.index)
    return Pairs(tuple(a for a in stage.axes if a not in (outer, inner)), outer, inner)


def _is_plain_reduction(stage: Stage) -> bool:
    single = stage.kind == "reduce" and len(stage.loops) == len(stage.axes) + 1
    return single and not stage.is_result and "float" in stage.value.dtype


def _likelihood(family: Family) -> tuple[bool, bool, bool]:
    """Of two products in a row only one can be a table. Prefer the one that looks the larger."""
    nodes = walk(stage.value for stage in family.consumers)
    curved = (n for n in nodes if OPERATIONS[n.op].cost > 4 or n.op in ("max", "min", "select"))
    return _has_peak(family), _is_batched(family), any(map(family.reads, curved))


def _is_a_layer(family: Family) -> Node:
    """Return the sizes at which the tables are a layer's activations, and so are better stored."""
    term, along = family.root.value.args
    if _has_peak(family) or _is_batched(family) or not sides(term, family.root.axes):
        return FALSE
    return family.pairs.inner.extent <= WIDEST_LAYER * along.extent


def _has_peak(family: Family) -> bool:
    forward = (stage for stage in family.consumers if "float" in stage.value.dtype)
    return any(stage.value.op in ("amax", "amin") for stage in forward)


def _is_batched(family: Family) -> bool:
    """Tell whether both arrays of the first product have some axis of the batch."""
    reads = [read for read in family.root.loads if family.root.loops[-1] in read.axes]
    return any(all(along in read.axes for read in reads) for along in family.pairs.batch)


def _grown(function: Function, root: Stage, pairs: Pairs, companions: bool) -> Family | None:
    """With `companions`, other products over the same pairs join, such as a gradient's."""
    family = Family(root, pairs, {root.buffer: root}, meanings={root: {a: a for a in root.axes}})
    count = 0
    while count < len(family.tables):
        count, family.consumers = len(family.tables), []
        for stage in function.stages:
            reads = [read for read in stage.loads if read.data.memory in family.tables]
            if reads and not _admit(family, stage, reads):
                return None
            for other, meanings in _companions(function, family, stage) if companions else ():
                family.tables[other.buffer], family.meanings[other] = other, meanings
    reduces = any(stage.kind == "reduce" for stage in family.consumers)
    return family if reduces and len(family.consumers) <= MOST_CONSUMERS else None


def _admit(family: Family, stage: Stage, reads: list[Node]) -> bool:
    """Take in a reader, unless it needs the table stored."""
    whole = [read for read in reads if _is_whole(read)]
    picks = [read for read in reads if read not in whole]
    family.picks.update(picks)
    if any(read.data.base for read in reads) or any(picked(family, r) is None for r in picks):
        return False
    if not whole:
        return True
    if stage.kind in ("scan", "largest"):
        return False
    meanings = _meanings(family, max(whole, key=lambda read: len(read.args)))
    pairs, pair = family.pairs, {family.pairs.outer, family.pairs.inner}
    for read in whole:
        own = _meanings(family, read)
        if (
            not own.keys() <= meanings.keys()
            or {meanings[a] for a in own if own[a] in pair} != pair
        ):
            return False
    widths = [a for a in stage.loops if a not in meanings]
    summed = {meanings.get(a) for a in stage.loops if a not in stage.axes}
    if len(meanings) < len(pairs.axes) or len(widths) > bool(summed & pair) or None in summed:
        return False
    family.meanings[stage] = meanings | {a: axis(a.extent, pairs.axes) for a in widths}
    if stage.kind == "map" and not stage.is_result:
        family.tables[stage.buffer] = stage
        return True
    family.consumers.append(stage)
    if (
        stage.kind == "map"
    ):  # A bias's gradient is as large as the table, but its value need not be.
        return stage.buffer.name.startswith(GRADIENT)
    is_table = stage.buffer in family.tables
    adds = stage.kind == "scatter" or stage.value.op == "sum"
    return not is_table and not summed >= pair and (adds or summed <= pair)


def _is_whole(read: Node) -> bool:
    sizes = tuple(index.extent for index in read.args if index.op == "axis")
    return sizes == read.data.shape and len(set(read.args)) == len(read.args)


def _meanings(family: Family, read: Node) -> dict[Node, Node]:
    table = family.tables[read.data]
    return {at: family.meanings[table][own] for at, own in zip(read.args, table.axes, strict=True)}


def picked(family: Family, read: Node) -> int | None:
    """Return the place of the one index that the others decide, as a row does its label."""
    table = family.tables[read.data]
    for along in reversed(family.pair_of(table)):
        place = table.axes.index(along)
        rest = read.args[:place] + read.args[place + 1 :]
        steps = {own for at in rest for own in at.axes if has_unit_step(at, own)}
        if all(len(at.axes) == 1 for at in rest) and len(rest) == len(steps) == len(read.axes):
            return place
    return None


def _companions(
    function: Function, family: Family, stage: Stage
) -> Iterator[tuple[Stage, Meanings]]:
    meanings = family.meanings.get(stage, {})
    for read in stage.loads if meanings else ():
        other = function.definitions.get(read.data)
        if (
            not other
            or other.buffer is not read.data
            or other in family.meanings
            or not _is_whole(read)
            or read.axes - set(meanings)
        ):
            continue
        own = {a: meanings[at] for a, at in zip(other.axes, read.args, strict=True)}
        pair = {a for a in own if own[a] in (family.pairs.outer, family.pairs.inner)}
        if len(pair) == 2 and set(own.values()) <= set(family.pairs.axes):
            sided = not any(source.axes >= pair for source in other.loads)
            if other.kind == "map" or (_is_plain_reduction(other) and sided):
                yield other, own
