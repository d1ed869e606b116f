"""Where an element is in memory."""

from tvmops.compiler.graph import TRUE, Buffer, Node, const, intern
from tvmops.runtime.dtypes import INDEX, item_size


def address_of(buffer: Buffer) -> Node:
    return intern("address", INDEX, (), buffer)


def size_in_bytes(buffer: Buffer) -> Node:
    size = const(item_size(buffer.dtype))
    for extent in buffer.shape:
        size *= extent
    return size


def offset(buffer: Buffer, indices: tuple[Node, ...], inner: Node) -> Node:
    """Return an element's distance from the first. `inner` spaces an interleaved row's elements."""
    if buffer.interleaved:
        row, column = indices
        return row // inner * buffer.shape[1] * inner + row % inner + column * inner
    total = const(0)
    for at, size in zip(indices, buffer.shape, strict=True):
        total = at if total is const(0) else total * size + at
    return total


def in_bounds(buffer: Buffer, indices: tuple[Node, ...]) -> Node:
    """Return the test that an element exists. An index that a loop provides needs none."""
    inside = TRUE
    for at, size in zip(indices, buffer.shape, strict=True):
        if not (buffer.temporary or (at.op == "axis" and at.extent is size)):
            inside &= (at >= 0) & (at < size)
    return inside
