"""Loads and stores of a vector that has only some of its lanes, and touches no memory in others."""

from typing import Any

from tvm import tirx

from tvmops.ir.graph import TRUE, Node, const
from tvmops.schedules.emitter import Emitter
from tvmops.schedules.tir import flat_buffer, index, vector_type


def _spread(emit: Emitter, node: Node, slope: int, lanes: int) -> Any:
    """Return a vector with its lanes `slope` apart, and zeros between."""
    order = [lanes if i % slope else i // slope for i in range(slope * lanes)]
    vector, zeros = (emit.expr(x, lanes) for x in (node, const(0, node.dtype)))
    return tirx.Shuffle([vector, zeros], order) if slope > 1 else vector


def read(emit: Emitter, view: Any, start: Node, slope: int, mask: Node, lanes: int) -> Node:
    """Read elements `slope` apart. Lanes outside the mask are 0."""
    dtype, wanted = str(view.ty.dtype), _spread(emit, mask, slope, lanes)
    place = tirx.Ramp(emit.expr(start), index(1), slope * lanes)
    found = tirx.op.masked_load(vector_type(dtype, slope * lanes), view, place, wanted)
    if slope > 1:
        found = tirx.Shuffle([found], list(range(0, slope * lanes, slope)))
    return emit.adopt(
        tirx.Select(emit.expr(mask, lanes), found, emit.expr(const(0, dtype), lanes)), dtype, lanes
    )


def write(
    emit: Emitter,
    view: Any,
    start: Node,
    slope: Node,
    value: Node,
    mask: Node,
    count: Node,
    lanes: int,
) -> None:
    """Write the first `count` lanes, which are those of the mask, `slope` apart."""
    new, place = emit.expr(value, lanes), tirx.Ramp(emit.expr(start), index(1), lanes)
    dense = slope.equals(1)
    with emit.when(dense & count.equals(lanes)):  # With AVX2, a mask makes a store slow.
        emit.add(tirx.BufferStore(view, new, [place]))
    with emit.when(dense & (count < lanes)):
        emit.add(tirx.Evaluate(tirx.op.masked_store(view, new, place, emit.expr(mask))))
    if dense is not TRUE:
        with emit.when(slope.equals(2)):
            spaced, wanted = (_spread(emit, node, 2, lanes) for node in (value, mask))
            wide = tirx.Ramp(emit.expr(start), index(1), 2 * lanes)
            emit.add(tirx.Evaluate(tirx.op.masked_store(view, spaced, wide, wanted)))
        with emit.when(~dense & ~slope.equals(2)):
            spilled = flat_buffer("lanes", value.dtype, lanes, 64)
            emit.add(tirx.AllocBuffer(spilled))
            emit.add(tirx.BufferStore(spilled, new, [tirx.Ramp(index(0), index(1), lanes)]))
            with emit.loop(count, "lane") as lane:
                element = tirx.BufferLoad(spilled, [emit.expr(lane)])
                emit.add(tirx.BufferStore(view, element, [emit.expr(start + lane * slope)]))
