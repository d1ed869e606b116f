"""A reduction down each column, such as a parameter's gradient: the sum over the rows.

Each block of rows adds into a row of its own, and those are then added in order.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvmops.ir.graph import (
    TRUE,
    Node,
    Operand,
    apply,
    axis,
    ceil_div,
    identity,
    load,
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
from tvmops.schedules.cpu.sweep import Sweep, sweep

BLOCKS = 32  # Enough to share among threads, where the rows allow.
FEWEST_ROWS = 8  # In a block. This bounds the working memory.
MOST_ROWS = 128  # They are added plainly, so this bounds the error.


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
        return tuple(
            Store(p.buffer, p.axes, apply(MONOIDS[r.op].combine, r.args[0], load(p.buffer, p.axes)))
            for p, r in zip(self._starts, (store.value for store in self._stores), strict=True)
        )

    def each_row(
        self, emit: CpuEmitter, body: Callable[[], None], bounds: tuple[Node, Node] | None = None
    ) -> None:
        """Start the current block's row, and emit `body` for each of its rows."""
        sweep(emit, self.column, self._how, bounds=bounds, stores=self._starts)
        first = self.block * self._size
        with emit.loop(minimum(self.row.extent - first, self._size), "row") as i:
            emit.bind(self.row, first + i)
            body()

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

    def chunk(emit: CpuEmitter, bounds: tuple[Node, Node]) -> None:
        add = partial(sweep, emit, blocks.column, how, bounds=bounds, stores=blocks.updates)
        blocks.each_row(emit, add, bounds)

    first = Chunks((blocks.block, blocks.column), how).each_chunk(chunk, FEWEST_ROWS)
    return Schedule(TRUE, [first, blocks.combine()])
