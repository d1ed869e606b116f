"""Merges neighbouring axes into one, so that the rules for rows and columns apply to more."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from tvmops.ir.factors import is_product
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Buffer, Node, Stride, apply, axis, load, maximum, reduce, rewriter, walk
from tvmops.ir.nest import Nest, Store
from tvmops.ir.operations import INSIDE
from tvmops.passes.tables import members


class _Merger:
    """Rewrites over one axis in the place of two. An array that has both is viewed with one."""

    def __init__(self, outer: Node, inner: Node, taken: Container[Node]) -> None:
        self.pair, self.both = (outer, inner), axis(outer.extent * inner.extent, taken)
        self._views: dict[tuple[Buffer, int], Buffer] = {}
        parts = {outer: self.both // inner.extent, inner: self.both % inner.extent}
        self.rewritten = rewriter(self._read, parts)

    def place(self, indices: tuple[Node, ...]) -> int | None:
        return next((i for i in range(len(indices)) if indices[i : i + 2] == self.pair), None)

    def element(self, buffer: Buffer, indices: tuple[Node, ...]) -> tuple[Buffer, tuple[Node, ...]]:
        at = self.place(indices)
        if at is None or buffer.shape[at : at + 2] != tuple(a.extent for a in self.pair):
            return buffer, indices
        if (buffer, at) not in self._views:
            shape = (*buffer.shape[:at], self.both.extent, *buffer.shape[at + 2 :])
            strides = buffer.strides
            if strides:
                strides = (
                    *strides[:at],
                    _joined(strides[at], strides[at + 1], self.pair[1].extent),
                    *strides[at + 2 :],
                )
            self._views[buffer, at] = replace(
                buffer, shape=shape, strides=strides, base=buffer.memory
            )
        return self._views[buffer, at], (*indices[:at], self.both, *indices[at + 2 :])

    def _read(self, node: Node, _: tuple[Node, ...]) -> Node | None:
        if node.op != "load" or node.axes.isdisjoint(self.pair):
            return None
        buffer, indices = self.element(node.data, node.args)
        sized = zip(indices, buffer.shape, strict=True)
        known = (
            apply(INSIDE, i) if i in self.pair and i.extent is size else i for i, size in sized
        )
        return load(buffer, map(self.rewritten, known), node.dtype)


def _joined(outer: Stride, inner: Stride, size: Node) -> Stride:
    size = maximum(size, 1)
    jump = outer.step - size * inner.step
    for run, step in inner.jumps:  # Each run divides the inner axis.
        jump -= size // run * step
    return Stride(
        inner.step, (*inner.jumps, (size, jump), *((size * r, j) for r, j in outer.jumps))
    )


def merged_reductions(function: Function) -> Function:
    """Make one reduction of two along neighbouring axes, and merge those axes in every stage."""
    products = {
        stage.buffer for stage in function.stages if is_product(stage.value) or stage.kind == "scan"
    }
    products |= members(function)
    while chains := _chains(function, products):
        first, inner = next(iter(chains.items()))
        taken = {own for stage in function.stages for own in stage.loops}
        merger = _Merger(first.loops[-1], inner.loops[-1], taken)
        stages = []
        for stage in function.stages:
            if stage in chains and (stage.loops[-1], chains[stage].loops[-1]) == merger.pair:
                body = merger.rewritten(chains[stage].value.args[0])
                stage = replace(stage, value=reduce(stage.value.op, body, merger.both))
            elif _may_merge(stage, products) and merger.place(stage.axes) is not None:
                stage = Stage(
                    *merger.element(stage.buffer, stage.axes), merger.rewritten(stage.value)
                )
            stages.append(stage)
        function = function.with_stages(stages)
    return function


def _may_merge(stage: Stage, products: Container[Buffer]) -> bool:
    """A product's rules take any number of axes, and its epilogue must have the same."""
    epilogue = stage.kind == "map" and any(read.data in products for read in stage.loads)
    return not (stage.kind not in ("map", "reduce") or stage.buffer in products or epilogue)


def _chains(function: Function, products: Container[Buffer]) -> dict[Stage, Stage]:
    """Return each reduction that only goes on with another, along the axis before that one's."""
    readers = Counter(read.data.memory for stage in function.stages for read in stage.loads)
    found = {}
    for stage in (stage for stage in function.stages if stage.kind == "reduce" and stage.axes):
        body = stage.value.args[0]
        inner = function.definitions.get(body.data.memory) if body.op == "load" else None
        if not inner or body is not inner.element or inner.value.op != stage.value.op:
            continue
        if inner.buffer in products:
            continue
        pair = stage.loops[-1], inner.loops[-1]
        indices = [read.args for read in inner.loads]
        plain = all(i in pair or i.axes.isdisjoint(pair) for each in indices for i in each)
        beside = any(each[i : i + 2] == pair for each in indices for i in range(len(each)))
        if plain and beside and readers[body.data.memory] == 1 and pair[1] not in stage.axes:
            found[stage] = inner
    return found


def merged_nest(nest: Nest) -> Nest:
    """Return a nest of at most two loops, as far as all its work lies inside the first two."""
    stores, nodes = nest.stores, walk(nest.values)
    pair, reductions = stores[0].axes[:2], [node for node in nodes if node.is_reduction]
    deep = reductions or any(len(store.axes) > 2 for store in stores)
    shared = len(pair) == 2 and all(store.axes[:2] == pair for store in stores)
    if nest.kind not in ("loops", "totals", "columns") or not (
        deep and shared and all(n.axes >= set(pair) for n in reductions)
    ):
        return nest
    merger = _Merger(pair[0], pair[1], {*nodes, *(own for store in stores for own in store.axes)})
    stores = tuple(
        Store(*merger.element(s.buffer, s.axes), merger.rewritten(s.value)) for s in stores
    )
    return merged_nest(replace(nest, stores=stores, unmerged=nest.unmerged or nest.stores))
