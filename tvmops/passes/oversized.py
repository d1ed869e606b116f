"""Keeps a product that is only reduced, as in a nearest neighbour, from filling the memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvmops.ir.graph import Buffer, Node, load, loads, substitute, times
from tvmops.ir.nest import Nest

# Elements that such a product may have beyond its operands' own, and still be tiled and stored.
MOST_STORED = 2**28


def with_unstored_products(nests: Sequence[Nest]) -> Iterator[Nest]:
    """Give the reader a second nest for larger sizes, which works out each element as it goes."""
    readers: dict[Buffer, list[tuple[Nest, Node]]] = defaultdict(list)
    for nest in nests:
        for read in loads(nest.values):
            readers[read.data.memory].append((nest, read))
    fitting: dict[Nest, Node] = {}
    unstored: dict[Nest, Nest] = {}
    for nest in (nest for nest in nests if nest.kind == "product" and len(nest.stores) == 1):
        (store,) = nest.stores
        if len(readers[store.buffer]) != 1 or store.value.op != "sum":
            continue
        ((reader, read),) = readers[store.buffer]
        reduces = all(len(s.axes) + 1 == len(store.axes) for s in reader.stores)
        plain = reader.kind in ("loops", "columns") and reader not in fitting
        if reduces and plain and read is load(store.buffer, store.axes):
            operands = sum(times(read.data.shape) for read in loads(nest.values))
            fits = fitting[nest] = fitting[reader] = (
                times(store.buffer.shape) - operands <= MOST_STORED
            )
            whole = (
                replace(s, value=substitute(s.value, {read: store.value})) for s in reader.stores
            )
            unstored[reader] = Nest(tuple(whole), local=(store.buffer, *reader.local), when=~fits)
    for nest in nests:
        if nest in unstored:
            yield unstored[nest]
        yield replace(nest, when=fitting[nest]) if nest in fitting else nest
