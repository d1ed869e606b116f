"""Finds the indices that a kernel must check: those that no loop or guard keeps in range."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tvmops.errors import UnsupportedError
from tvmops.ir.axes import anywhere, either
from tvmops.ir.cutting import Holder, cut, expanded
from tvmops.ir.factors import conjuncts, unmasked
from tvmops.ir.function import Check, Function, Stage
from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Buffer,
    Node,
    const,
    in_range,
    intern,
    is_natural,
    loads,
    rewriter,
    select,
    walk,
)
from tvmops.ir.indexing import canonical, with_canonical_indices
from tvmops.ir.intervals import outcomes
from tvmops.ir.operations import WITHIN
from tvmops.ir.program import formula
from tvmops.ir.ranges import impossible
from tvmops.ir.scans import Scan
from tvmops.runtime.call_spec import Bound
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.faults import CHECKS
from tvmops.runtime.signature import UPSTREAM
from tvmops.transforms.adjoint import Adjoint
from tvmops.transforms.scatter import scattered

_STAND_IN = "@checked"


def checked(
    function: Function, axes: Mapping[Buffer, Sequence[str]], required: Sequence[Node] = ()
) -> Function:
    """Add a check of each such index, where its branch is taken. `axes` names the inputs'."""
    whole = expanded(function.rewritten(rewriter(with_canonical_indices)))
    hold = Holder(whole)
    upstreams = {buffer for custom in whole.custom_gradients for buffer in custom.upstreams}
    found: dict[tuple[str, str | Node, Node | None, bool, bool], list[Node]] = defaultdict(list)
    possible: dict[Node, Node] = {}
    axis: str | Node
    # Inputs come first. A stage mostly reads one at its own index, and then needs no check.
    for node, used, aligned in sorted(
        _doubtful_reads(whole, hold), key=lambda read: read[0].data not in axes
    ):
        for place, (index, size) in enumerate(_indices(node)):
            bad = _outside(used, index, size, required)
            if (node.data not in axes and bad in possible) or bad is FALSE:
                continue
            possible[bad] = _may_leave(index, size)
            given = [n for n in reversed(loads([index])) if n.data in axes and n.axes <= index.axes]
            source = min(given, key=lambda read: read.dtype != INDEX, default=None)
            if node.data in axes:
                target, axis = node.data.name, axes[node.data][place]
            elif node.data in upstreams:
                target, axis = UPSTREAM, ""
            else:
                target, axis = (
                    f"the stage {node.data if node.op == WITHIN else node.data.label}",
                    size,
                )
            found[target, axis, source, source is index, aligned].append(bad)
    if len(found) > CHECKS:
        raise UnsupportedError(f"it has more than {CHECKS} different indices that need a check.")
    checks: list[Check] = []
    for (target, axis, source, direct, aligned), bads in found.items():
        name = None if source is None else source.data.name
        bound = Bound(target, axis if isinstance(axis, str) else formula(axis), name, direct)
        may = either(possible[bad] for bad in bads)
        checks.append(Check(either(bads), _position(source), len(checks), bound, aligned, may))
    whole = replace(whole, stages=(*whole.stages, *hold.stages), checks=tuple(checks))
    return cut(whole.rewritten(rewriter(lambda node, args: args[0] if node.op == WITHIN else None)))


def _outside(used: Node, index: Node, size: Node, required: Sequence[Node]) -> Node:
    """Return the test that an index is used and out of range, over as few axes as will do.

    A window's guards would otherwise make a check as long as the convolution.
    """
    guards = list(conjuncts(used))
    bad = either(~test for test in conjuncts(in_range(index, size)) if test not in guards)
    if bad is FALSE or impossible(used & bad):
        return FALSE
    if (known := _known(index, size, required)) is not TRUE and impossible(known & bad):
        return FALSE
    axes = bad.axes.union(*(guard.axes for guard in guards if loads([guard])))
    for _ in guards:
        axes = axes.union(*(guard.axes for guard in guards if guard.axes & axes))
    return anywhere(used, used.axes - axes) & bad


def _known(index: Node, size: Node, required: Sequence[Node]) -> Node:
    """Return what every call has been required to meet, as far as it bears on an index."""
    sizes = {node for node in walk([index, size]) if node.op == "argument"}
    known = [test for test in required if not sizes.isdisjoint(walk([test]))]
    # The prover takes each product for an unknown of its own, so it must be told these.
    for product in (node for node in walk(known) if node.op == "mul" and is_natural(node)):
        known.append((product <= 0) | ((product.args[0] > 0) & (product.args[1] > 0)))
    known += [along.extent > 0 for along in index.axes if known]
    if known and index.op == "floordiv":
        known.append(~in_range(index.args[0], index.args[1] * size) | in_range(index, size))
    return functools.reduce(operator.and_, known, TRUE)


def _may_leave(index: Node, size: Node) -> Node:
    """Return a test of the sizes. A group's `h // n` needs a check only where `n` does not fit."""
    if loads([index]) or not index.axes:
        return TRUE
    ranges = {along: (const(0), along.extent - 1) for along in index.axes}
    return ~outcomes(in_range(index, size), ranges)[0]


def _position(source: Node | None) -> Node:
    position = const(0)
    if source is not None:
        for index, size in zip(source.args, source.data.shape, strict=True):
            position = position * size + select(in_range(index, size), index, 0)
    return position


def _indices(node: Node) -> list[tuple[Node, Node]]:
    """Return each index at which a node reads an input or a stage, with the size of its axis."""
    if node.op == "load":
        return list(zip(node.args, node.data.shape, strict=True))
    return [(node.args[1], node.args[2])] if node.op == WITHIN else []


def _is_doubtful(node: Node) -> bool:
    return any(in_range(index, size) is not TRUE for index, size in _indices(node))


def _as_maps(stage: Stage, hold: Holder) -> Iterator[Stage]:
    """Yield a map or a reduction, or else results that read all that the stage does."""
    value, axes = stage.value, stage.loops
    if stage.kind in ("map", "reduce"):
        yield stage
        return
    if stage.kind == "scan":
        scan = Scan.of(value)
        before = [hold(scan.node(slot, "before")) for slot in range(len(scan.carries))]
        roots = [*scan.unrolled(before), *scan.inits]
    elif stage.kind == "scatter":
        test, term = unmasked(value.args[0])
        for index, size in zip(value.args[1:], stage.buffer.shape, strict=True):
            term = intern(WITHIN, term.dtype, (term, canonical(index), size), stage.buffer.label)
        roots = [select(test, term, 0)]
    else:
        roots = [value.args[0]]
    for root in roots:
        yield Stage(Buffer(_STAND_IN, root.dtype, tuple(own.extent for own in axes)), axes, root)


def _doubtful_reads(function: Function, hold: Holder) -> Iterator[tuple[Node, Node, bool]]:
    """Yield each read that may be out of range, the test that its value is used, and `aligned`.

    The test goes from the results back to the inputs, as an adjoint does.
    """
    uses: dict[Node | Buffer, list[Node]] = {}
    nodes: dict[Stage, list[Node]] = {}
    seen: set[Node] = set()
    stages = [each for stage in function.stages for each in _as_maps(stage, hold)]
    moved: set[Node | Buffer] = {s.buffer for s in stages if s.buffer.name == _STAND_IN}
    for stage in stages:
        nodes[stage] = walk([stage.value], seen)
        seen.update(nodes[stage])
        for node in nodes[stage]:
            sources = [*node.args, node.data] if node.op == "load" else node.args
            if _is_doubtful(node) or any(source in uses for source in sources):
                uses[node] = []
        if stage.value in uses:
            uses[stage.buffer] = []
    written = {gradient for custom in function.custom_gradients for gradient in custom.gradients}
    for stage in (stage for stage in reversed(stages) if stage.buffer in uses):
        used = TRUE if stage.is_result or stage.buffer in written else either(uses[stage.buffer])
        used = hold(used) if used.axes else used
        uses[stage.value].append(anywhere(used, set(stage.axes) - stage.value.axes))
        moved |= {stage.value} if stage.buffer in moved else set()
        for node in reversed(nodes[stage]):
            if (used := either(uses.get(node, ()))) is FALSE:
                continue
            if _is_doubtful(node):
                yield node, used, node not in moved
            if node.op == "load" and node.data in uses:
                source = function.definitions[node.data]
                parts = scattered(node, Adjoint(used, ()), source.axes, "float32", hold)
                uses[node.data] += [part.live for part in parts]
                moved |= {node.data} if node in moved or node is not source.element else set()
            for arg, test in _operands(node):
                if arg in uses:
                    axes = node.axes | {node.args[1]} if node.is_reduction else node.axes
                    uses[arg].append(anywhere(used & test, axes - arg.axes))
                    moved |= {arg} if node in moved else set()


def _operands(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each operand, with the test that it counts."""
    tests = [TRUE] * len(node.args)
    if node.op == "select":
        tests[1:] = node.args[0], ~node.args[0]
    elif node.op in ("and", "or") and node.dtype != INDEX:
        tests[1] = node.args[0] if node.op == "and" else ~node.args[0]
    return zip(node.args, tests, strict=True)
