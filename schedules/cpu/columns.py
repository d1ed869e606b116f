"""A reduction down each column, such as a parameter's gradient: the sum over the rows.

Each block of rows adds into a row of its own, and those are then added in order.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tvmops.ir.graph import (
    TRUE,
    Node,
    Operand,
    apply,
    axis,
    ceil_div,
    const,
    identity,
    load,
    loads,
    maximum,
    minimum,
    reduce,
)
from tvmops.ir.nest import Nest, Store, temporary
from tvmops.ir.operations import MONOIDS
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.chunks import CHUNK, Chunks
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.sweep import Sweep, sweep

BLOCKS = 32  # Enough to share among threads, where the rows allow.
FEWEST_ROWS = 8  # In a block. This bounds the working memory.
MOST_ROWS = 128  # They are added plainly, so this bounds the error.
_JAM = 8  # Rows that are added in registers, and share the arithmetic of their indices.
_AHEAD = 1024  # Elements to prefetch by. Narrow rows need it to reach past the jammed ones.


class Blocks:
    """The blocks of rows for some stores, each a reduction down the columns."""

    def __init__(self, stores: Sequence[Store], machine: Machine, chunks: Operand = 1) -> None:
        """Where threads also share `chunks` of the columns, fewer blocks are enough."""
        self._stores, self._how = stores, Sweep(machine.lanes)
        self.row, (self.column,) = stores[0].value.args[1], stores[0].axes
        self._size = minimum(maximum(self.row.extent * chunks // BLOCKS, FEWEST_ROWS), MOST_ROWS)
        self.block = axis(ceil_div(self.row.extent, self._size), (self.row, self.column))
        axes = (self.block, self.column)
        self._starts = [temporary("parts", axes, identity(store.value)) for store in stores]

    @property
    def updates(self) -> tuple[Store, ...]:
        """The stores that add one element to its block's row."""
        return self._adding(store.value.args[0] for store in self._stores)

    def _adding(self, terms: Iterable[Node]) -> tuple[Store, ...]:
        return tuple(
            replace(
                part, value=apply(MONOIDS[s.value.op].combine, term, load(part.buffer, part.axes))
            )
            for part, s, term in zip(self._starts, self._stores, terms, strict=True)
        )

    def _begin(self, emit: CpuEmitter, bounds: tuple[Node, Node] | None) -> tuple[Node, Node]:
        """Start the current block's row. Return the block's first row and its count of rows."""
        sweep(emit, self.column, self._how, bounds=bounds, stores=self._starts)
        first = self.block * self._size
        return first, minimum(self.row.extent - first, self._size)

    def each_row(self, emit: CpuEmitter, body: Callable[[], None]) -> None:
        """Emit `body` for each row of the current block. It must write the `updates`."""
        first, count = self._begin(emit, None)
        with emit.loop(count, "row") as i:
            emit.bind(self.row, first + i)
            body()

    def add_rows(self, emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
        """Add up the current block's rows, in some of the columns."""
        first, count = self._begin(emit, bounds)
        reductions = [store.value for store in self._stores]

        def fetch(span: Span) -> None:
            for read in loads(r.args[0] for r in reductions) if span.lanes > 1 else ():
                if read.args == (self.row, self.column):
                    emit.prefetch(read.data, read.args, const(_AHEAD), span.lanes)

        def add(span: Span) -> None:
            rows = first + done, first + minimum(done + _JAM, count)
            sweep(emit, self.row, Sweep(short=True), reductions, lambda _: fetch(span), rows)
            emit.store(*self._adding(reductions))

        with emit.loop(ceil_div(count, _JAM), "rows") as turn:
            done = turn * _JAM
            sweep(emit, self.column, self._how, (), add, bounds)

    def combine(self) -> Step:
        totals = [
            reduce(store.value.op, load(part.buffer, part.axes), self.block)
            for store, part in zip(self._stores, self._starts, strict=True)
        ]

        def finish(emit: CpuEmitter) -> None:
            sweep(emit, self.block, Sweep(), totals)
            pairs = zip(self._stores, totals, strict=True)
            emit.store(*(Store(store.buffer, store.axes, total) for store, total in pairs))

        def chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
            sweep(emit, self.column, self._how, (), lambda _: finish(emit), bounds)

        return Chunks((self.column,), self._how).each_chunk(chunk, self.block.extent)


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    chunks = ceil_div(nest.stores[0].axes[0].extent, CHUNK)
    blocks, how = Blocks(nest.stores, machine, chunks), Sweep(machine.lanes)
    first = Chunks((blocks.block, blocks.column), how).each_chunk(blocks.add_rows, FEWEST_ROWS)
    return Schedule(TRUE, [first, blocks.combine()])
