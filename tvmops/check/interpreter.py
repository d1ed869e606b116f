"""Runs a function in NumPy, stage by stage: the declaration with no schedule."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops.check import estimates
from tvmops.check.estimates import Estimate
from tvmops.check.limits import ELEMENT_TOLERANCE
from tvmops.check.tensor_cores import FLUSHED, allowance
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import Buffer, Node, loads, rewriter, walk
from tvmops.ir.operations import MAX_SHIFTED, STOP
from tvmops.ir.program import Program
from tvmops.ir.scans import Scan
from tvmops.passes.tables import pairs_of, unstored
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.parameters import given_slot

SLAB = 1 << 17  # The most points of an expression that are worked out at once, where that can be.
_STEP = 1024  # The points that take as long as one step of a scan.
_FEW_TABLES, _TILE = 16, 4096  # However small, each further table takes an emulated GPU a tile.

Ranges = dict[Node, range]  # The part of each axis that a slab covers.


class Interpreter:
    """A program at given sizes and options, which go by their kernel arguments' names.

    Beyond the stages that are still to be read, it holds only a slab's worth of any expression.
    With `tensor_cores`, the errors allow for those.
    """

    def __init__(
        self, program: Program, scalars: Mapping[str, Any], tensor_cores: bool = False
    ) -> None:
        given = {given_slot(number): 1 for number in range(len(program.spec.results))}
        self._function, self._scalars = program.function, given | dict(scalars)
        self._half = program.half if tensor_cores else None
        self._inner: set[Node] = set()  # The sums that another goes on with.
        self._sizes: dict[Node, int] = {}
        self.stopped: Callable[[Estimate], Estimate] | None = None  # What `te.stop_gradient` gives.

    def size(self, extent: Node) -> int:
        if extent not in self._sizes:
            self._sizes[extent] = self._slab(extent, {}, {}).value.item()
        return self._sizes[extent]

    @functools.cached_property
    def _tables(self) -> set[Buffer]:
        """Those that chains work out a tile at a time, at these sizes."""
        chained = (own for when, own in unstored(self._function) if self.size(when))
        return {table for family in next(chained) for table in family.tables}

    def points(self) -> int:
        """Return the most points that any stage loops over, which is what a run costs."""
        stages = self._function.stages
        steps = (self.size(s.value.args[0].extent) * _STEP for s in stages if s.kind == "scan")
        loops = (math.prod(self.size(a.extent) for a in s.loops) for s in stages)
        tables = (
            math.prod(self.size(a.extent) for a in p.batch)
            for p in filter(None, map(pairs_of, stages))
        )
        return max(*loops, *steps, *((count - _FEW_TABLES) * _TILE for count in tables), 0)

    @np.errstate(all="ignore")
    def run(
        self, arrays: Mapping[str, Any], only: Collection[str] | None = None
    ) -> dict[str, Estimate]:
        """Return the results by their buffers' names: all, or `only` some."""
        whole = self._function
        wanted = (
            s for s in whole.stages if not s.is_result or only is None or s.buffer.name in only
        )
        stages = _nested(whole.with_stages(wanted)).stages
        last_reader = {read.data.memory: stage for stage in stages for read in stage.loads}
        known: dict[Buffer, Any] = {b: arrays[b.name] for b in last_reader if not b.temporary}
        results = {}
        for stage in stages:
            own = {"scatter": self._scattered, "scan": self._scanned, "largest": self._largest}
            found = own.get(stage.kind, self._stage)(stage, known)
            if stage.is_result:
                results[stage.buffer.name] = found.reshaped(self._shape(stage.buffer.memory))
            else:
                known[stage.buffer.memory] = found
            known = {
                buffer: held for buffer, held in known.items() if last_reader[buffer] is not stage
            }
        return results

    def _shape(self, buffer: Buffer) -> list[int]:
        return [self.size(size) for size in buffer.shape]

    def _stage(self, stage: Stage, known: Mapping[Buffer, Any]) -> Estimate:
        shape, kind = self._shape(stage.buffer), stage.value.dtype
        arrays = (
            np.zeros(shape, "float64" if "float" in kind else kind),
            np.zeros(shape),
            np.zeros(shape),
        )
        for ranges in self._slabs(stage.axes, self._depth(stage.value)):
            found, at = (
                self._slab(stage.value, ranges, known),
                tuple(slice(r.start, r.stop) for r in ranges.values()),
            )
            for array, part in zip(arrays, (found.value, found.terms, found.error), strict=True):
                array[at] = part
        return Estimate(*arrays)

    def _scattered(self, stage: Stage, known: Mapping[Buffer, Any]) -> Estimate:
        shape = self._shape(stage.buffer)
        arrays = [np.zeros(shape) for _ in range(3)]
        for ranges in self._slabs(stage.axes, 1):
            term, *indices = (self._slab(arg, ranges, known) for arg in stage.value.args)
            counts = [len(part) for part in ranges.values()]
            at = [np.broadcast_to(index.value, counts) for index in indices]
            inside = np.all([(i >= 0) & (i < n) for i, n in zip(at, shape, strict=True)], 0)
            error = sum((index.error for index in indices), term.error)
            for array, part in zip(arrays, (term.value, term.terms, error), strict=True):
                np.add.at(
                    array, tuple(i[inside] for i in at), np.broadcast_to(part, counts)[inside]
                )
        if "float" not in stage.value.dtype:
            return Estimate(arrays[0].astype(INDEX), *arrays[1:])
        own = estimates.STEP_SHARE * ELEMENT_TOLERANCE[stage.value.dtype] * np.abs(arrays[0])
        return Estimate(arrays[0], arrays[1], arrays[2] + own)

    def _scanned(self, stage: Stage, known: Mapping[Buffer, Any]) -> Estimate:
        scan, (slot, moment, _) = Scan.of(stage.value), stage.value.data
        ranges = {own: range(self.size(own.extent)) for own in scan.axes}
        place, shape = scan.axes.index(scan.along), [len(own) for own in ranges.values()]
        one = [1 if n == place else size for n, size in enumerate(shape)]
        states = [self._slab(init, ranges, known) for init in scan.inits]
        arrays = [
            np.zeros(one if moment == "final" else shape, kind)
            for kind in (states[slot].value.dtype, float, float)
        ]

        def keep(turn: int) -> None:
            for array, part in zip(arrays, vars(states[slot]).values(), strict=True):
                array[(slice(None),) * place + (slice(turn, turn + 1),)] = part

        for turn in ranges[scan.along][:: -1 if scan.reverse else 1]:
            if moment == "before":
                keep(turn)
            here, old = (
                ranges | {scan.along: range(turn, turn + 1)},
                dict(zip(scan.carries, states, strict=True)),
            )
            states = [self._slab(step, here, known, old) for step in scan.steps]
            if moment == "after":
                keep(turn)
        if moment == "final":
            keep(0)
        return Estimate(*arrays).reshaped(self._shape(stage.buffer))

    def _largest(self, stage: Stage, known: Mapping[Buffer, Any]) -> Estimate:
        """An index is in doubt where rounding may swap its element with a neighbour."""
        found = self._stage(new_stage(stage.loops, stage.value.args[0]), known)
        k = self.size(stage.axes[-1].extent)
        count = found.value.shape[-1]
        order = count - 1 - np.argsort(found.value[..., ::-1], kind="stable")[..., ::-1]
        value, error = (np.take_along_axis(x, order, -1) for x in (found.value, found.error))
        gaps = value[..., :-1] - value[..., 1:]
        near = np.pad(
            (gaps > 0) & (gaps <= error[..., :-1] + error[..., 1:]),
            [(0, 0)] * (value.ndim - 1) + [(1, 1)],
        )
        doubt = np.where(near[..., :k] | near[..., 1 : k + 1], np.inf, 0)
        return Estimate(order[..., :k], np.zeros(doubt.shape), doubt)

    def _depth(self, root: Node) -> int:
        """Return the most points that the reductions under a node add to each of its own."""
        own = (node.axes - root.axes for node in walk([root]))
        return max(math.prod(self.size(axis.extent) for axis in axes) for axes in own)

    def _slabs(self, axes: tuple[Node, ...], depth: int) -> Iterator[Ranges]:
        if not axes:
            yield {}
            return
        size = self.size(axes[-1].extent)
        step = min(max(SLAB // max(depth, 1), 1), max(size, 1))
        for ranges in self._slabs(axes[:-1], depth * step):
            for start in range(0, size, step):
                yield ranges | {axes[-1]: range(start, min(start + step, size))}

    def _slab(
        self,
        root: Node,
        ranges: Ranges,
        known: Mapping[Buffer, Any],
        states: Mapping[Node, Estimate] | None = None,
    ) -> Estimate:
        """Every array has one dimension for each of `ranges`, of size 1 where it does not vary."""
        nodes = walk([root], _Reductions())
        last_user = {arg: node for node in nodes for arg in node.args}
        done: dict[Node, Estimate] = {}
        for node in [*(n for n in (root, *last_user) if n.is_reduction), *nodes]:
            if node.is_reduction:
                done[node] = self._reduced(node, ranges, known)
                continue
            args = [done[arg] for arg in node.args]
            done[node] = (
                states[node]
                if states and node in states
                else self._estimate(node, args, ranges, known)
            )
            for arg in {arg for arg in node.args if last_user[arg] is node}:
                del done[arg]
        return done[root]

    def _reduced(self, node: Node, ranges: Ranges, known: Mapping[Buffer, Any]) -> Estimate:
        body, along = node.args
        size = self.size(along.extent)
        # An outer loop along the same axis is not this one, but keeps its dimension.
        outer = {(along.extent if axis is along else axis): part for axis, part in ranges.items()}
        self._inner |= {body} if node.op == body.op == "sum" else set()
        found = estimates.reduced(node, self._slab(body, outer | {along: range(size)}, known), size)
        half = self._half if node.op == "sum" and node not in self._inner else None
        if half and (more := allowance(node, half, self._tables)) is not None:
            self._inner |= {own for own in walk([more]) if own.op == "sum"} - set(walk([node]))
            bound = self._slab(more, ranges, known).value
            return replace(found, error=found.error + np.where(np.isfinite(found.value), bound, 0))
        return found

    def _estimate(
        self, node: Node, args: list[Estimate], ranges: Ranges, known: Mapping[Buffer, Any]
    ) -> Estimate:
        if node.op in ("const", "argument"):
            number = node.data if node.op == "const" else self._scalars[node.data]
            return estimates.given(np.reshape(number, [1] * len(ranges)), node.dtype)
        if node.op == "axis":
            part = ranges[node]
            return Estimate(
                np.arange(part.start, part.stop).reshape(
                    [len(part) if axis is node else 1 for axis in ranges]
                )
            )
        if node.op == "load":
            return self._loaded(node, args, known[node.data.memory], len(ranges))
        if node.op == STOP and self.stopped:
            return self.stopped(args[0])
        found = estimates.applied(node, args)
        flushes = self._half and node.op == "exp" and node.args[0].op == MAX_SHIFTED
        return replace(found, error=found.error + FLUSHED) if flushes else found

    def _loaded(self, node: Node, indices: list[Estimate], array: Any, rank: int) -> Estimate:
        """A read out of range gives any element: its branch is not taken, or it is a fault."""
        shape = self._shape(node.data)
        inside = [np.clip(i.value, 0, max(n - 1, 0)) for i, n in zip(indices, shape, strict=True)]

        def picked(whole: Any) -> Any:
            if not all(shape):
                whole = np.zeros([max(n, 1) for n in shape], whole.dtype)
            whole = np.reshape(whole, [max(n, 1) for n in shape])
            return whole[tuple(inside)] if shape else whole.reshape([1] * rank)

        if isinstance(array, Estimate):
            found = Estimate(*map(picked, (array.value, array.terms, array.error)))
        else:
            found = estimates.given(picked(np.asarray(array)), node.dtype)
        return Estimate(found.value, found.terms, sum((i.error for i in indices), found.error))


class _Reductions:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.is_reduction


def _nested(function: Function) -> Function:
    """Put each reduction inside the one that goes on with it, as in a sum over several axes.

    Its own stage would be larger than any that was declared.
    """
    readers = Counter(read.data.memory for stage in function.stages for read in stage.loads)
    done: dict[Node, Node] = {}
    rewritten, stages = rewriter(done=done), []
    inner = {
        read
        for s in function.stages
        if s.kind == "reduce"
        for read in loads([s.value])
        if s.loops[-1] in read.axes and len(read.axes) == len(s.loops)
    }
    for stage in function.stages:
        stages.append(replace(stage, value=rewritten(stage.value)))
        if stage.kind == "reduce" and stage.element in inner and readers[stage.buffer.memory] == 1:
            done[stage.element] = stages[-1].value
    return function.with_stages(stages)
