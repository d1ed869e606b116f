"""Reverse mode: from a function to one that also gives its inputs' gradients.

A node is a tensor over its axes, and so is its adjoint. Where an operand has fewer axes than its
user, which is a broadcast, its adjoint is summed over the others.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import replace

from tvmops.errors import NoGradientError
from tvmops.ir.cutting import Holder, cut, expanded
from tvmops.ir.function import CustomGradient, Function, Stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    apply,
    axes_of,
    cast,
    const,
    load,
    select,
    walk,
)
from tvmops.ir.operations import NONZERO, STOP
from tvmops.ir.scans import Scan
from tvmops.transforms.adjoint import Adjoint, added, chained
from tvmops.transforms.derivatives import slopes
from tvmops.transforms.scans import Unrolled
from tvmops.transforms.scatter import by_scatter, scattered
from tvmops.transforms.shifts import cancelling
from tvmops.transforms.singularities import Singularities


def vjp(
    function: Function,
    seeds: Mapping[Buffer, Adjoint],
    gradients: Mapping[Buffer, Buffer],
    real: str,
    gathers: Container[Node] = (),
    masks: Mapping[Node, Node] | None = None,
    smooth: bool = False,
) -> Function:
    """Return the function with one more result for each input in `gradients`.

    `seeds` are the results' adjoints, over their own axes. `real` is the compute type. The
    loads in `gathers` take a scatter even where their indices could be inverted. Each of the
    `masks` stays inside a sum along its axis. A `smooth` function has no singularity to test for.
    """
    if not gradients:
        return replace(function, custom_gradients=()).with_stages(function.stages)
    sweep = _Sweep(expanded(function), seeds, gradients, real, gathers, masks or {}, smooth)
    stages = sweep.run()
    for source, target in gradients.items():
        stages.append(Stage(target, axes_of(source.shape), sweep.adjoint_of(source)))
    return cut(Function((*stages, *sweep.hold.stages), checks=sweep.function.checks))


class _Sweep:
    """One walk from the results back to the inputs."""

    def __init__(
        self,
        function: Function,
        seeds: Mapping[Buffer, Adjoint],
        inputs: Mapping[Buffer, Buffer],
        real: str,
        gathers: Container[Node],
        masks: Mapping[Node, Node],
        smooth: bool,
    ) -> None:
        self._masks, self._smooth = masks, smooth
        self._gathers, self._levels = gathers, cancelling(function)
        self.function, self.hold, self._real = function, Holder(function), real
        self._customs = {out: c for c in function.custom_gradients for out in c.outputs}
        self._delivered: set[CustomGradient] = set()
        self._singularities = Singularities()
        self._arriving: dict[Node | Buffer, list[Adjoint]] = defaultdict(list)
        self._arriving |= {buffer: [seed] for buffer, seed in seeds.items()}
        self._active: set[Node | Buffer] = set(inputs)
        self._nodes: dict[Stage, list[Node]] = {}  # Those that no earlier stage holds.
        self._unrolled: dict[Scan, Unrolled] = {}
        self._states: dict[Scan, list[Stage]] = defaultdict(list)
        seen: set[Node] = set()
        for stage in function.stages:
            roots = [stage.value]
            if stage.kind == "scan":
                scan = Scan.of(stage.value)
                self._states[scan].append(stage)
                if scan not in self._unrolled:
                    self._unrolled[scan] = Unrolled(scan, self.hold)
                roots = self._unrolled[scan].steps
            seen.update(nodes := walk(roots, seen))
            self._nodes[stage] = nodes
            for node in filter(self._moves, nodes):
                self._active.add(node)
            custom = self._customs.get(stage.buffer)
            sources = custom.inputs if custom else roots
            if "float" in stage.value.dtype and not self._active.isdisjoint(sources):
                self._active.add(stage.buffer)

    def _moves(self, node: Node) -> bool:
        sources = [node.data] if node.op == "load" else node.args
        moves = "float" in node.dtype and not self._active.isdisjoint(sources)
        return moves and node not in self._levels and node.op != STOP

    def run(self) -> list[Stage]:
        """Return the function's stages, with the upstreams of hand-written gradients defined."""
        stages = dict(self.function.definitions)
        for stage in reversed(self.function.stages):
            if stage.kind == "scan":
                self._enter_scan(stage)
            elif stage.buffer in self._active and self._arriving[stage.buffer]:
                if custom := self._customs.get(stage.buffer):
                    upstream = custom.upstreams[custom.outputs.index(stage.buffer)]
                    value = cast(self.adjoint_of(stage.buffer), upstream.dtype)
                    stages[upstream] = Stage(upstream, stage.axes, value)
                    self._deliver(custom)
                else:
                    self._enter(stage)
            for node in reversed(self._nodes[stage]):
                if node in self._active and self._arriving[node]:
                    self._pass_on(node, added(self._arriving.pop(node), node.dtype))
        return list(stages.values())

    def adjoint_of(self, buffer: Buffer) -> Node:
        parts = self._arriving[buffer]
        return added(parts, self._real).value(self._real) if parts else const(0, self._real)

    def _axes(self, buffer: Buffer) -> tuple[Node, ...]:
        stage = self.function.definitions.get(buffer)
        return stage.axes if stage and stage.kind != "scatter" else axes_of(buffer.shape)

    def _deliver(self, custom: CustomGradient) -> None:
        for source, gradient in zip(custom.inputs, custom.gradients, strict=True):
            if source in self._active and custom not in self._delivered:
                if isinstance(gradient, str):
                    raise NoGradientError(gradient)
                self._arriving[source].append(Adjoint(TRUE, (load(gradient, self._axes(source)),)))
        self._delivered.add(custom)

    def _enter(self, stage: Stage) -> None:
        """An intermediate's adjoint is a stage too, or a chain of them would grow exponentially."""
        dtype = self._real if stage.is_result else stage.value.dtype
        adjoint = added(self._arriving[stage.buffer], dtype)
        if not stage.is_result:
            label = stage.buffer.label and f"d_{stage.buffer.label}"
            total = self.hold(adjoint.value(dtype), label)
            adjoint = Adjoint(TRUE if adjoint.live is TRUE else apply(NONZERO, total), (total,))
        value = stage.value
        if stage.kind == "scatter":  # Each term takes the adjoint of the element that it went to.
            value, *indices = value.args
            adjoint = adjoint.renamed(
                dict(zip(self._axes(stage.buffer), indices, strict=True)), self.hold
            )
        self._arriving[value].append(adjoint.summed(set(stage.axes) - value.axes, dtype))

    def _enter_scan(self, stage: Stage) -> None:
        """The first of a scan's stages is reached last, when all have their adjoints."""
        scan = Scan.of(stage.value)
        reached = [
            s for s in self._states[scan] if s.buffer in self._active and self._arriving[s.buffer]
        ]
        if stage is not self._states[scan][0] or not reached:
            return
        given = [const(0, state.dtype) for state in scan.carries]
        for own in reached:
            slot, moment, _ = own.value.data
            value = cast(self.adjoint_of(own.buffer), own.value.dtype)
            if moment == "final":  # With no step at all, that is the first state.
                empty = Adjoint(scan.along.extent.equals(0), (value,))
                self._arriving[scan.inits[slot]].append(
                    empty.summed(set(own.axes) - scan.inits[slot].axes, value.dtype)
                )
                value = select(scan.last, value, 0)
            given[slot] = (
                value if given[slot].op == "const" and not given[slot].data else given[slot] + value
            )
        for step, adjoint in self._unrolled[scan].adjoints(given, self._backward):
            self._arriving[step].append(adjoint.summed(set(scan.axes) - step.axes, step.dtype))

    def _pass_on(self, node: Node, adjoint: Adjoint) -> None:
        if node.op == "load":
            given = node, adjoint, self._axes(node.data), node.dtype, self.hold
            parts = [by_scatter(*given, wide=True)] if node in self._gathers else scattered(*given)
            self._arriving[node.data] += parts
            return
        for operand, part in self._backward(node, adjoint, self._active):
            self._arriving[operand].append(part)

    def _backward(
        self, node: Node, adjoint: Adjoint, wanted: Collection[Node | Buffer]
    ) -> Iterator[tuple[Node, Adjoint]]:
        for operand, axes, (test, *factors) in slopes(node):
            if operand in wanted:
                if not self._smooth:
                    test &= self._singularities.counts(node, operand, adjoint.factors)
                factors = [f if isinstance(f, Node) else const(f, node.dtype) for f in factors]
                live = adjoint.live_along(axes - node.axes)
                part = Adjoint(live & test, chained(adjoint.factors, factors))
                yield operand, part.summed(axes - operand.axes, node.dtype, self._masks)
