"""Cuts a chain into passes, in each of which a block owns all that it writes.

A sum along the outer axis, such as a key's gradient, gets a pass with the axes swapped, and works
out the tables again. That takes no atomics, so a call repeats to the bit.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tvmops.ir.axes import either
from tvmops.ir.factors import sides
from tvmops.ir.graph import FALSE, TRUE, Node, const, loads, select, walk
from tvmops.ir.operations import OPERATIONS
from tvmops.passes.chains import is_matrix_product, parts_of
from tvmops.passes.online import Corrections
from tvmops.runtime.dtypes import item_size
from tvmops.schedules.chain import TILE, Chain, Consumer
from tvmops.schedules.cuda.tiles.factoring import Factored, factored
from tvmops.schedules.cuda.tiles.panels import PanelSource
from tvmops.schedules.cuda.tiles.spans import Run
from tvmops.schedules.cuda.tiles.units import (
    RegisterTiles,
    TensorCores,
    Unit,
    unit_for,
    unit_for_weights,
)

SLAB_BYTES = 128  # Of each point's features, in one panel.
SLABS = 2  # In a chunk, which is one step of the pipeline: 128 features of 16 bits.


@dataclass(frozen=True, eq=False)
class Product:
    """A table, or a consumer with a width. `along` is the former's depth, or the latter's width.

    One with no two sides has no `f`, and is worked out term by term. Otherwise its `inner` source
    goes through the pipeline, and a table has an `outer` one too.
    """

    along: Node
    unit: Unit
    f: Factored | None = None
    inner: PanelSource | None = None
    outer: PanelSource | None = None
    slabs: int = SLABS

    @property
    def slab(self) -> int:
        return SLAB_BYTES // item_size(self.unit.dtype)

    @property
    def chunk(self) -> int:
        return self.slabs * self.slab

    @property
    def sources(self) -> list[PanelSource]:
        return [source for source in (self.inner, self.outer) if source]

    @property
    def may_spoil(self) -> bool:
        """Whether the unit may give NaN or infinity where the formula does not."""
        if self.f is None:
            return False
        return self.f.mask is not TRUE or any(map(self.unit.rounds, (self.f.left, self.f.right)))


@dataclass(frozen=True)
class ChainPass:
    """Consumers that reduce the inner axis and the same `summed` ones, or else one scatter."""

    c: Chain
    summed: frozenset[Node]
    tables: Mapping[Node, Product]
    wide: Mapping[Consumer, Product]
    swapped: bool

    @property
    def scatter(self) -> Consumer | None:
        return None if self.summed else self.c.consumers[0]

    @property
    def narrow(self) -> list[Consumer]:
        return [x for x in self.c.consumers if self.summed and x not in self.wide]

    @property
    def piped(self) -> list[Product]:
        """The products whose operands go through shared memory, in order."""
        return [p for p in (*self.tables.values(), *self.wide.values()) if p.f]

    @property
    def on_tensor_cores(self) -> bool:
        products = (*self.tables.values(), *self.wide.values())
        return all(isinstance(product.unit, TensorCores) for product in products)

    @property
    def roots(self) -> list[Node]:
        """What it works out for each pair."""
        weights = {x: product.f.left for x, product in self.wide.items() if product.f}
        scales = [n for t in self.tables.values() if t.f for n in (t.f.scale, t.f.counts)]
        return [*(weights.get(consumer, consumer.term) for consumer in self.c.consumers), *scales]

    def along(self, axis: Node) -> list[Node]:
        """List their largest parts that read memory, and vary along only this axis of the pair."""
        allowed, own, nodes = {axis, *self.c.pairs.batch}, set[Node](), walk(self.roots)
        for node in nodes:
            if node.axes <= allowed and node.op != TILE and own.issuperset(node.args):
                own.add(node)
        edges = dict.fromkeys(
            [*self.roots, *(arg for n in nodes if n not in own for arg in n.args)]
        )
        return [node for node in edges if node in own and axis in node.axes and loads([node])]

    @property
    def cost(self) -> int:
        """Roughly the instructions that those take."""
        own = (
            n for n in walk(self.roots) if n.axes >= set(self.c.pairs.axes[-2:]) and n.op != TILE
        )
        return sum(OPERATIONS[node.op].cost for node in own)

    @property
    def copyable(self) -> Node:
        test = TRUE if self.piped and not self.scatter else FALSE
        for product in self.piped:
            for source in product.sources:
                test &= source.copyable(product.unit.dtype)
        return test

    @property
    def is_one_chunk(self) -> Node:
        products = (*self.tables.values(), *self.wide.values())
        return ~either(product.along.extent > product.chunk for product in products)

    def quick(self, slabs: int = SLABS) -> "ChainPass":
        """Return it with chunks of so many slabs, and no guards that only keep 0 from NaN."""
        wide = {
            x: replace(p, slabs=min(slabs, p.slabs), f=p.f and p.f.unguarded)
            for x, p in self.wide.items()
        }
        tables = {leaf: replace(p, slabs=slabs) for leaf, p in self.tables.items()}
        return replace(self, tables=tables, wide=wide)

    def halved(self) -> "ChainPass":
        """Return it with half the sums in registers. Tensor cores give the same bits either way."""
        halved = {x: replace(p, slabs=1) for x, p in self.wide.items() if not p.unit.compensates}
        return replace(self, wide={**self.wide, **halved})

    def in_turn(self, axis: Node) -> Node:
        """Return the test that the points of an axis add into the same memory."""
        return self.c.shared(axis) if self.scatter else TRUE if axis in self.summed else FALSE

    def counts(self, blocks: Node) -> tuple[list[Node], list[Node]]:
        """Along the batch and the blocks, return how many go to different tasks, and in turn."""
        axes = *self.c.pairs.batch, self.c.pairs.outer
        both = list(zip(axes, [*(axis.extent for axis in axes[:-1]), blocks], strict=True))
        apart = [select(self.in_turn(axis), const(1), count) for axis, count in both]
        return apart, [select(self.in_turn(axis), count, 1) for axis, count in both]


def passes(c: Chain, half: str | None) -> Iterator[ChainPass]:
    alike: dict[frozenset[Node], list[Consumer]] = defaultdict(list)
    for consumer in c.consumers:
        alike[frozenset(parts_of(consumer.total)[1])].append(consumer)
    for summed, group in alike.items():
        pairs = c.pairs.swapped if c.pairs.outer in summed else c.pairs
        online = c.online if summed == {c.pairs.inner} else Corrections({}, {})
        turned = [replace(consumer, pairs=pairs) for consumer in group]
        wide = {x: _weighted(x, x.width, half) for x in turned if summed and x.width is not None}
        for consumers in [turned] if online.gaps else _shares(turned, wide):
            used = set(walk(consumer.total for consumer in consumers))
            tables = {leaf: table for leaf, table in c.tables.items() if leaf in used}
            own = Chain(pairs, tables, tuple(consumers), online, c.counts)
            products = {leaf: _table(table, own, half) for leaf, table in tables.items()}
            yield ChainPass(
                own,
                summed,
                products,
                {x: wide[x] for x in consumers if x in wide},
                pairs != c.pairs,
            )


def _shares(consumers: list[Consumer], wide: Mapping[Consumer, Product]) -> list[list[Consumer]]:
    """Registers hold the sums of two consumers on tensor cores, or of one that is compensated."""
    most = 1 if any(product.unit.compensates for product in wide.values()) else 2
    first = [x for x in consumers if x not in wide] + list(wide)[:most]
    return [first, *(list(wide)[n : n + most] for n in range(most, len(wide), most))]


def _table(table: Node, c: Chain, half: str | None) -> Product:
    """An element gets the same bits in every pass, whichever axis is the outer one."""
    term, along = table.args
    pair = sorted(c.pairs.axes[-2:], key=lambda axis: axis.order)
    if table.op != "sum" or not sides(term, pair):
        return Product(along, RegisterTiles(table.dtype))
    f = factored(term, pair[:1], pair[1:], [along])
    values = dict(zip(pair, (f.left, f.right), strict=True))
    inner, outer = (
        PanelSource(values[a], Run.of([a]), Run.of([along])) for a in c.pairs.axes[:-3:-1]
    )
    return Product(along, unit_for(half, f.left, f.right), f, inner, outer)


def _weighted(consumer: Consumer, width: Node, half: str | None) -> Product:
    outer, inner = consumer.pairs.axes[-2:]
    slabs = 1 if consumer.total.dtype == "float64" else SLABS  # Its functions need the registers.
    if not is_matrix_product(consumer.total, outer, width):
        return Product(width, RegisterTiles(consumer.total.dtype), slabs=slabs)
    f = factored(consumer.term, [outer], [width])
    right = PanelSource(f.right, Run.of([width]), Run.of([inner]))
    return Product(width, unit_for_weights(half, f.right), f, right, slabs=slabs)
