"""Proves that a maximum is subtracted only for stability, so that no gradient flows through it.

In a softmax that gradient is 0, but only as a sum of terms that cancel, which would cost a pass.
The proof follows what each node does when the maximum alone rises by d.
"""

import math
from dataclasses import dataclass, replace

from tvmops.ir.axes import rename
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Node, const, walk
from tvmops.ir.operations import COMPARISONS, MAX_SHIFTED, NONZERO, STOP


@dataclass(frozen=True)
class _Response:
    """A node becomes `value + k * d`, or `value * exp(k * d)` if it `scales`.

    k is `count` times the product of `factors`, each a node and whether it divides. `at` are the
    indices of the maximum whose d that is.
    """

    scales: bool
    count: float
    factors: frozenset[tuple[Node, bool]] = frozenset()
    at: tuple[Node, ...] = ()


_NONE = _Response(False, 0)


def cancelling(function: Function) -> set[Node]:
    """Return the maxima that cancel, and the functions of one that are subtracted in its place."""
    nodes = walk(stage.value for stage in function.stages)
    raised: set[Node] = set()
    for node in nodes:
        if node.op == "amax" or (not node.is_reduction and not raised.isdisjoint(node.args)):
            raised.add(node)
    subtracted = {node.args[1] for node in nodes if node.op == "sub"}
    found = {stage.value for stage in function.stages if stage.buffer in function.levels}
    for node in reversed(nodes):
        level = node.op in ("max", "select") and node in raised and node in subtracted
        if "float" in node.dtype and (level or node.op == "amax") and node not in found:
            found |= {node} if _cancels(node, function, found) else set()
    return found


def _cancels(peak: Node, function: Function, fixed: set[Node]) -> bool:
    """Tell whether the results are the same function of the inputs for any value of `peak`."""
    responses: dict[Node, _Response | None] = dict.fromkeys(fixed, _NONE)
    responses[peak] = _Response(False, 1, at=tuple(peak.axes))
    for node in walk((stage.value for stage in function.stages), {peak, *fixed}):
        found = [responses[arg] for arg in node.args]
        known = [response for response in found if response]
        if len(known) < len(found):
            responses[node] = None
        elif not (places := {response.at for response in known if response is not _NONE}):
            stage = function.definitions.get(node.data) if node.op == "load" else None
            responses[node] = _read(responses[stage.value], stage, node) if stage else _NONE
        elif len(places) > 1 or (
            node.is_reduction and any(node.args[1] in i.axes for i in min(places))
        ):
            responses[node] = None  # It mixes elements that have different peaks.
        else:
            responses[node] = _respond(node, *known)
    # A gradient that is written by hand need not cancel where the value does.
    written = [buffer for custom in function.custom_gradients for buffer in custom.inputs]
    watched = (s for s in function.stages if s.is_result or s.buffer in written)
    return all(responses[stage.value] is _NONE for stage in watched)


def _read(response: _Response | None, stage: Stage, read: Node) -> _Response | None:
    if response is None or response is _NONE:
        return response
    if stage.kind not in ("map", "reduce") or any(factor.axes for factor, _ in response.factors):
        return None
    if any(node.is_reduction for node in walk(response.at)):
        return None
    meanings = dict(zip(stage.axes, read.args, strict=True))
    return replace(response, at=tuple(rename(index, meanings) for index in response.at))


def _respond(node: Node, a: _Response, b: _Response = _NONE, *rest: _Response) -> _Response | None:
    op = node.op
    if op == STOP:  # Its value moves, but no gradient follows that.
        return None
    if op == MAX_SHIFTED or (op == "abs" and a.scales):
        return a
    if op == NONZERO:
        return _NONE if a.scales else None
    if op in COMPARISONS:  # No shift or positive factor takes a value past infinity, or past 0.
        moving, limit = (a, node.args[1]) if b is _NONE else (b, node.args[0])
        fixed = limit.op == "const" and (
            math.isinf(limit.data) or (moving.scales and not limit.data)
        )
        return _NONE if fixed else None
    if op == "exp" and not a.scales:
        return replace(a, scales=True)
    if op == "log" and a.scales:
        return replace(a, scales=False)
    if op == "logaddexp":
        return a if not a.scales and a == b else None
    if op in ("add", "sub"):
        return a if a.scales and a == b else _combined(a, b, op == "sub", scales=False)
    if op in ("mul", "div"):
        if a.scales or b.scales:
            return _combined(a, b, op == "div", scales=True)
        if b is _NONE:
            return _times(a, node.args[1], op == "div")
        return _times(b, node.args[0], False) if a is _NONE and op == "mul" else None
    if node.is_reduction and all(node.args[1] not in factor.axes for factor, _ in a.factors):
        return a if op in ("amax", "amin") or (a.scales and op == "sum") else None
    if op == "select" and a is _NONE:
        (c,), zero = rest, const(0, node.dtype)
        if b == c or (b.scales and node.args[2] is zero):
            return b
        return c if c.scales and node.args[1] is zero else None
    return None


def _combined(a: _Response, b: _Response, opposed: bool, scales: bool) -> _Response | None:
    moving = [response for response in (a, b) if response is not _NONE]
    if any((r.scales, r.factors) != (scales, moving[0].factors) for r in moving):
        return None
    count = a.count - b.count if opposed else a.count + b.count
    return replace(moving[0], count=count) if count else _NONE


def _times(a: _Response, factor: Node, divides: bool) -> _Response | None:
    if factor.op == "const" and factor.data:
        return replace(a, count=a.count * factor.data ** (-1 if divides else 1))
    if (factor, divides) in a.factors:
        return None
    if (factor, not divides) in a.factors:
        return replace(a, factors=a.factors - {(factor, not divides)})
    return replace(a, factors=a.factors | {(factor, divides)})
