"""Where an element is in memory."""

import itertools

from tvmops.ir.graph import TRUE, Buffer, Node, const, in_range, intern
from tvmops.ir.indexing import has_unit_step
from tvmops.runtime.dtypes import INDEX

# (index, run, jump, ...): what a `Stride`'s jumps add. Where all are 0, it takes no division.
JUMPED = "jumped"


def address_of(buffer: Buffer) -> Node:
    return intern("address", INDEX, (), buffer.memory)


def offset(buffer: Buffer, indices: tuple[Node, ...], inner: Node) -> Node:
    """Return an element's distance from the first. `inner` spaces an interleaved row's elements."""
    return spaced_offset(buffer, indices, inner) * step_of(buffer)


def spaced_offset(buffer: Buffer, indices: tuple[Node, ...], inner: Node) -> Node:
    """Return `offset` as if the buffer did not repeat one number."""
    if buffer.interleaved:
        (row, column), whole = indices, buffer.shape[1] * inner
        start = _along(buffer, 0, row // inner) if buffer.strides else row // inner * whole
        return start + row % inner + column * inner
    total = const(0)
    for place, (at, size) in enumerate(zip(indices, buffer.shape, strict=True)):
        total = total + _along(buffer, place, at) if buffer.strides else total * size + at
    return total


def _along(buffer: Buffer, place: int, at: Node) -> Node:
    stride = buffer.strides[place]
    jumps = tuple(itertools.chain(*stride.jumps))
    return at * stride.step + (intern(JUMPED, INDEX, (at, *jumps)) if jumps else 0)


def step_of(buffer: Buffer) -> Node:
    """Return 1, or for an upstream that is one number, 0. A vector from there holds its repeats."""
    return const(1) if buffer.step is None else buffer.step


def row_distance(buffer: Buffer) -> Node:
    """Return how far a matrix's next row mostly is."""
    return buffer.strides[0].step if buffer.strides else buffer.shape[1]


def in_bounds(buffer: Buffer, indices: tuple[Node, ...]) -> Node:
    """Return the test that an element exists."""
    inside = TRUE
    for at, size in zip(indices, buffer.shape, strict=True):
        inside &= TRUE if buffer.scratch else in_range(at, size)
    return inside


def runs_along(read: Node, axis: Node) -> bool:
    """Tell whether a load takes neighbours in a row at neighbouring points of an axis."""
    if axis not in read.axes or (read.data.strides and read.data.strides[-1].jumps):
        return False
    *leading, last = read.args
    return all(axis not in index.axes for index in leading) and has_unit_step(last, axis)
