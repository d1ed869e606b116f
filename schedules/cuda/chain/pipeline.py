"""Brings the operands of a tile's products into shared memory, a chunk of features at a time.

Inner operands take turns in two slots. An outer one stays for the whole task if it is one chunk.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvmops.ir.graph import FALSE, TRUE, Node, argument, select
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.runtime.dtypes import BOOL
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.chain.pairs import column_bytes
from tvmops.schedules.cuda.chain.passes import SLAB_BYTES, ChainPass, Product
from tvmops.schedules.cuda.emitter import OWN_WARP, CudaEmitter, Registers, on_host, small
from tvmops.schedules.cuda.tiles.panels import Panel
from tvmops.schedules.cuda.tiles.spans import Run, Span
from tvmops.schedules.emitter import Variable


@dataclass(frozen=True)
class SharedLayout:
    """Shared memory has the slots, the columns' values, and then the outer operands' regions."""

    p: ChainPass
    b: Blocking

    @property
    def slot(self) -> int:
        return (
            self.b.columns
            * max((product.slabs for product in self.p.piped), default=0)
            * SLAB_BYTES
        )

    @property
    def region(self) -> int:
        return self.b.rows * max((table.slabs for table in self.tables), default=0) * SLAB_BYTES

    @property
    def regions_start(self) -> int:
        return 2 * self.slot + column_bytes(self.p, self.b)

    @property
    def tables(self) -> list[Product]:
        return [product for product in self.p.piped if product.outer]

    @property
    def resident(self) -> Node:
        fits = argument(SHARED_LIMIT) >= self.regions_start + len(self.tables) * self.region
        for table in self.tables:
            fits &= table.along.extent <= table.chunk
        return fits

    @property
    def bytes(self) -> Node:
        return select(self.resident, len(self.tables), 2) * self.region + self.regions_start


@dataclass(frozen=True)
class ReadyChunk:
    """A chunk that is ready in `slot`. It is `spoilt` if it lacks a value that is not finite."""

    chunk: Node
    slot: Node
    spoilt: Node = FALSE


class Pipeline(ABC):
    def __init__(self, emit: CudaEmitter, layout: SharedLayout, rows: Span) -> None:
        self._emit, self._layout, self._rows = emit, layout, rows
        self._resident = TRUE if layout.b.one_chunk else on_host(layout.resident)

    def begin(self, first: Span) -> None:
        """Start a block, whose first tile this is."""
        self._emit.do("barrier")
        with self._emit.when(self._resident):
            for table in self._layout.tables:
                self._bring(table, ReadyChunk(small(0), small(0)), self._rows, self.outer)

    @abstractmethod
    @contextmanager
    def steps(
        self, product: Product, tile: Span, following: Span, spoilt: Node = FALSE
    ) -> Iterator[ReadyChunk]:
        """Repeat the body for each chunk of a product. Every thread of the block must come here."""

    @contextmanager
    def _slabs(
        self, product: Product, step: ReadyChunk, unrolled: bool = True
    ) -> Iterator[tuple[Node, Span]]:
        """Repeat the body for a chunk's slabs, unless they are empty, and yield their features."""
        with self._emit.loop(small(product.slabs), unrolled=unrolled) as slab:
            features = Run.of([product.along]).span(step.chunk * product.slabs + slab, product.slab)
            with self._emit.when(slab.equals(0) | (features.count > 0)):
                yield slab, features

    @contextmanager
    def ready(self, product: Product, step: ReadyChunk, unrolled: bool = True) -> Iterator[Node]:
        """Repeat the body for the slabs that this warp multiplies: none, if it has no rows."""
        emit, busy = self._emit, OWN_WARP * self._layout.b.strip < self._rows.count
        with emit.when(busy), self._slabs(product, step, unrolled) as (slab, _):
            yield slab

    def inner(self, product: Product, step: ReadyChunk, slab: Node) -> Panel:
        assert product.inner
        points, terms = (self._layout.b.columns, product.slab)[:: 1 if product.outer else -1]
        panel = Panel(product.inner, product.unit.dtype, points, terms)
        return panel.moved(step.slot * self._layout.slot + slab * panel.bytes)

    def outer(self, product: Product, step: ReadyChunk, slab: Node) -> Panel:
        assert product.outer
        layout = self._layout
        panel = Panel(product.outer, product.unit.dtype, layout.b.rows, product.slab)
        region = select(self._resident, layout.tables.index(product), step.slot)
        return panel.moved(region * layout.region + slab * panel.bytes + layout.regions_start)

    def _fetch(self, product: Product, step: ReadyChunk, tile: Span) -> None:
        self._bring(product, step, tile, self.inner)
        if product.outer:
            with self._emit.when(~self._resident):
                self._bring(product, step, self._rows, self.outer)

    def _bring(
        self,
        product: Product,
        step: ReadyChunk,
        points: Span,
        panel: Callable[[Product, ReadyChunk, Node], Panel],
    ) -> None:
        with self._slabs(product, step, isinstance(self, Asynchronous)) as (slab, features):
            spans = (points, features) if product.outer else (features, points)
            self._fill(product, panel(product, step, slab), *spans)

    @abstractmethod
    def _fill(self, product: Product, panel: Panel, points: Span, terms: Span) -> None: ...


class Asynchronous(Pipeline):
    """Each chunk is copied while the one before is multiplied."""

    def begin(self, first: Span) -> None:
        self._slot = Variable(self._emit, small(0))
        with self._emit.when(first.count > 0):
            super().begin(first)
            self._fetch(self._layout.p.piped[0], ReadyChunk(small(0), small(0)), first)

    @contextmanager
    def steps(
        self, product: Product, tile: Span, following: Span, spoilt: Node = FALSE
    ) -> Iterator[ReadyChunk]:
        emit, piped, count = self._emit, self._layout.p.piped, self._layout.b.chunks(product)
        later = piped[(piped.index(product) + 1) % len(piped)]
        its_tile = following if later is piped[0] else tile
        with emit.rolled(small(count)) as chunk:
            emit.forget()
            slot = self._slot.get()
            emit.do("commit_copies")
            emit.do("wait_for_copies<0>")
            emit.do("barrier")  # All have this chunk, and have done with the other slot.
            more = (count > 1) & (chunk + 1 < small(count))
            with emit.when(more):
                self._fetch(product, ReadyChunk(chunk + 1, 1 - slot), tile)
            with emit.when(~more & (its_tile.count > 0)):
                self._fetch(later, ReadyChunk(small(0), 1 - slot), its_tile)
            self._slot.set(1 - slot)
            yield ReadyChunk(chunk, slot)

    def _fill(self, product: Product, panel: Panel, points: Span, terms: Span) -> None:
        panel.copy(self._emit, points, terms, self._layout.b.threads)


class Careful(Pipeline):
    """Computes any operand. A consumer's gets 0 in place of what is not finite."""

    _spoilt: Variable

    @contextmanager
    def steps(
        self, product: Product, tile: Span, following: Span, spoilt: Node = FALSE
    ) -> Iterator[ReadyChunk]:
        emit = self._emit
        with emit.rolled(small(self._layout.b.chunks(product))) as chunk:
            emit.forget(*self._layout.p.c.pairs.batch)
            self._spoilt = Variable(emit, spoilt)
            emit.do("barrier")
            self._fetch(product, ReadyChunk(chunk, small(0)), tile)
            yield ReadyChunk(chunk, small(0), emit.ask("any_thread", BOOL, self._spoilt.get()))

    def _fill(self, product: Product, panel: Panel, points: Span, terms: Span) -> None:
        panel.compute(
            self._emit, points, terms, self._layout.b.threads, partial(self._packed, product)
        )

    def _packed(self, product: Product, values: Registers) -> Registers:
        if product.may_spoil and not product.outer:
            self._spoilt.set(self._spoilt.get() | finite_part(self._emit, product, values))
        return product.unit.packed(self._emit, values)


def finite_part(emit: CudaEmitter, product: Product, values: Registers) -> Node:
    """Put 0 in place of each value that the unit cannot hold, and return the test that any was."""
    clean = Variable(emit, TRUE)
    with emit.unrolled(values.count) as index:
        holds = product.unit.holds(value := values[index])
        clean.set(clean.get() & holds)
        values[index] = select(holds, value, 0)
    return ~clean.get()
