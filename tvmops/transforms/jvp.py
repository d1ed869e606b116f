"""Forward mode: from a function to one that gives its results' tangents.

Its result is an ordinary function, with none of reverse mode's guards against a 0 that meets NaN,
which would hide a second derivative. So every higher derivative is this, repeated, and one `vjp`.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvmops.errors import NoGradientError
from tvmops.ir.axes import in_memory_order
from tvmops.ir.cutting import Holder, cut, expanded
from tvmops.ir.factors import is_product
from tvmops.ir.function import CustomGradient, Function, Stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    axes_of,
    cast,
    const,
    load,
    loads,
    make,
    rebuilt,
    reduce,
    rewriter,
    substitute,
    walk,
)
from tvmops.ir.operations import NONZERO, SCATTER, STOP
from tvmops.ir.scans import Scan, carries
from tvmops.transforms.adjoint import Adjoint, added, chained
from tvmops.transforms.derivatives import SMOOTH, slopes
from tvmops.transforms.shifts import cancelling
from tvmops.transforms.singularities import Singularities
from tvmops.transforms.vjp import vjp

# Through these, so many of a tangent's terms stay apart, so that each can be a product's.
_DISTRIBUTED, _MOST_TERMS = ("mul", "select"), 4
Terms = list[Adjoint]  # A tangent, as a sum of products that each exist under a test.


def jvp(function: Function, tangents: Mapping[Buffer, Buffer], real: str) -> Function:
    """`tangents` has that of each input that moves. A result that holds no floats stays."""
    whole = expanded(function)
    sweep = _Sweep(whole, tangents, real)
    stages = sweep.run()
    return cut(replace(whole, stages=(*stages, *sweep.stages, *sweep.hold.stages)))


class _Sweep:
    """One walk from the inputs on. `stages` are those of the intermediates' tangents."""

    def __init__(self, function: Function, tangents: Mapping[Buffer, Buffer], real: str) -> None:
        self._function, self._buffers, self._real = function, dict(tangents), real
        self._customs = {out: c for c in function.custom_gradients for out in c.outputs}
        self._levels, self._singularities = cancelling(function), Singularities()
        self._terms: dict[Node, Terms] = {}
        self.hold, self.stages = Holder(function), list[Stage]()

    def run(self) -> list[Stage]:
        """Return the function's own stages, with tangents for results."""
        needed, stages = self._needed(), []
        for stage in self._function.stages:
            if stage.buffer in needed and "float" in stage.value.dtype:
                if stage.is_result:
                    stage = replace(stage, value=_total(self._of(stage.value), stage.value.dtype))
                elif stage.buffer in self._customs:
                    self._transpose(self._customs[stage.buffer])
                elif (value := self._of_stage(stage.value)) is not None:
                    self.stages.append(Stage(self._new(stage.buffer), stage.axes, value))
            stages.append(stage)
        return stages

    def _needed(self) -> set[Buffer]:
        """A hand-written gradient stands for all that lies between its inputs and outputs."""
        needed = {stage.buffer for stage in self._function.results}
        for stage in reversed(self._function.stages):
            if stage.buffer in needed and "float" in stage.value.dtype:
                custom = self._customs.get(stage.buffer)
                needed.update(custom.inputs if custom else (read.data for read in stage.loads))
        return needed

    def _new(self, buffer: Buffer) -> Buffer:
        self._buffers[buffer] = replace(buffer, label=buffer.label and f"t_{buffer.label}")
        return self._buffers[buffer]

    def _of_stage(self, value: Node) -> Node | None:
        if value.op == SCATTER:
            terms = self._of(value.args[0])
            scattered = _total(terms, value.dtype), *value.args[1:]
            return make(SCATTER, value.dtype, scattered, value.data) if terms else None
        if value.op == "scan":
            return self._of_scan(Scan.of(value), *value.data[:2])
        return _total(terms, value.dtype) if (terms := self._of(value)) else None

    def _of(self, root: Node, known: dict[Node, Terms] | None = None) -> Terms:
        known = self._terms if known is None else known
        for node in walk([root], known):
            known[node] = self._rule(node, known) if "float" in node.dtype else []
        return known[root]

    def _rule(self, node: Node, known: dict[Node, Terms]) -> Terms:
        if node.op == "load":
            moved = self._buffers.get(node.data)
            return [Adjoint(TRUE, (load(moved, node.args, node.dtype),))] if moved else []
        if node.op == STOP or node in self._levels or not any(known[arg] for arg in node.args):
            return []
        if node.op == "prod":
            return [Adjoint(TRUE, (self._of_product(node, known[node.args[0]]),))]
        found = []
        for operand, axes, (test, *factors) in slopes(node, SMOOTH):
            terms = known[operand]
            test &= self._singularities.counts(node, operand, ())
            factors = [f if isinstance(f, Node) else const(f, node.dtype) for f in factors]
            apart = node.op in _DISTRIBUTED and operand.axes == node.axes
            apart = len(terms) < _MOST_TERMS and (apart or (node.op == "sum" and is_product(node)))
            if terms and not apart:
                terms = [_whole(terms, operand.dtype)]
            for term in terms:
                term = Adjoint(test & term.live, chained(term.factors, factors))
                found.append(_summed(term, axes - node.axes, node.dtype))
        return found

    def _of_scan(self, scan: Scan, slot: int, moment: str) -> Node | None:
        """The tangents go along beside the states, or alone if their steps need no state."""
        floats = [n for n, state in enumerate(scan.carries) if "float" in state.dtype]
        if not any(self._of(node) for node in (*scan.steps, *scan.inits)):
            return None
        dtypes = [state.dtype for state in (*scan.carries, *(scan.carries[n] for n in floats))]
        own = carries(scan.axes, dtypes)[len(scan.carries) :]
        known = {scan.carries[n]: [Adjoint(TRUE, (t,))] for n, t in zip(floats, own, strict=True)}
        steps, inits = (
            tuple(_total(self._of(nodes[n], known), nodes[n].dtype) for n in floats)
            for nodes in (scan.steps, scan.inits)
        )
        place = floats.index(slot)
        if set(scan.carries).isdisjoint(walk(steps)):
            first = carries(scan.axes, [state.dtype for state in own])
            steps = tuple(map(rewriter(done=dict(zip(own, first, strict=True))), steps))
            both = replace(scan, carries=first, steps=steps, inits=inits)
        else:
            states, place = (*scan.carries, *own), place + len(scan.carries)
            both = Scan(scan.along, scan.reverse, states, scan.steps + steps, scan.inits + inits)
        return both.node(place, moment)  # type: ignore[arg-type]

    def _of_product(self, node: Node, terms: Terms) -> Node:
        """A recurrence divides by nothing, so it is right at any order where factors are 0."""
        (factor, along), dtype = node.args, node.dtype
        so_far, moved = carries([*in_memory_order(node.axes, node), along], [dtype] * 2)
        steps = so_far * factor, moved * factor + so_far * _total(terms, dtype)
        scan = Scan(along, False, (so_far, moved), steps, (const(1, dtype), const(0, dtype)))
        return self.hold(scan.node(1, "final"))

    def _transpose(self, custom: CustomGradient) -> None:
        """The outputs' tangents are the gradient's own gradient, with respect to its upstreams."""
        moving = [
            p for p in zip(custom.inputs, custom.gradients, strict=True) if p[0] in self._buffers
        ]
        if not moving or not self._buffers.keys().isdisjoint(custom.outputs):
            return
        results, seeds = [], {}
        for source, gradient in moving:
            if isinstance(gradient, str):
                raise NoGradientError(gradient)
            axes, result = axes_of(source.shape), Buffer("@written", self._real, source.shape)
            results.append(Stage(result, axes, load(gradient, axes)))
            seeds[result] = Adjoint(TRUE, (load(self._buffers[source], axes, self._real),))
        own = self._function.definitions
        given = (s for s in own.values() if not (s.is_result or s.buffer in custom.upstreams))
        others = tuple(other for other in self._function.custom_gradients if other is not custom)
        targets = {u: Buffer("@transposed", self._real, u.shape) for u in custom.upstreams}
        written = Function((), others).with_stages([*given, *results])
        transposed = vjp(written, seeds, targets, self._real, smooth=True)
        transposed = transposed.rewritten(rewriter(partial(_unguarded, targets)))
        transposed = transposed.with_stages(s for s in transposed.stages if s.buffer not in seeds)
        if any(read.data in targets for stage in transposed.stages for read in stage.loads):
            raise NoGradientError(
                "the gradient function is not linear in upstream, so it gives no tangent and no "
                "second derivative."
            )
        outputs = dict(zip(targets.values(), custom.outputs, strict=True))
        for stage in (stage for stage in transposed.stages if stage.buffer not in own):
            if (output := outputs.get(stage.buffer)) and "float" in output.dtype:
                self.stages.append(
                    Stage(self._new(output), stage.axes, cast(stage.value, output.dtype))
                )
            elif not output:
                self.stages.append(stage)


def _unguarded(upstreams: Container[Buffer], node: Node, args: tuple[Node, ...]) -> Node | None:
    """Take it that neither a sum of gradients nor an upstream is 0, where that is tested."""
    if node.op in ("eq", "ne") and const(0, args[0].dtype) in args:
        ones = {read: const(1, read.dtype) for read in loads(args) if read.data in upstreams}
        return substitute(rebuilt(node, args), ones)
    return TRUE if node.op == NONZERO else None


def _whole(terms: Sequence[Adjoint], dtype: str) -> Adjoint:
    """One factor, so that a chain of operations stays linear in size."""
    total = added(terms, dtype)
    return (
        total
        if len(total.factors) == 1
        else Adjoint(total.live, (replace(total, live=TRUE).value(dtype),))
    )


def _summed(term: Adjoint, axes: frozenset[Node], dtype: str) -> Adjoint:
    if not axes:
        return term
    value = term.value(dtype)
    for along in reversed(in_memory_order(axes, value)):
        value = reduce("sum", value, along)
    return Adjoint(TRUE, (value,))


def _total(terms: Sequence[Adjoint], dtype: str) -> Node:
    return added(terms, dtype).value(dtype) if terms else const(0, dtype)
