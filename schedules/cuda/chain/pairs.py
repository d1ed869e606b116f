"""Takes a thread to each of its pairs in a tile, with what the pairs share worked out once.

What varies along the outer axis alone waits in registers, and along the inner one in shared memory.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tvmops.ir.graph import Node, cast, loads
from tvmops.runtime.dtypes import BOOL, item_size
from tvmops.schedules.cuda.chain.blocking import Blocking
from tvmops.schedules.cuda.chain.passes import ChainPass
from tvmops.schedules.cuda.emitter import OWN, OWN_WARP, SMALL, CudaEmitter, Registers
from tvmops.schedules.cuda.tiles.fragments import QUAD, column_of, row_of
from tvmops.schedules.cuda.tiles.spans import Span


def _held_as(node: Node) -> str:
    return SMALL if node.dtype == BOOL else node.dtype


def column_bytes(p: ChainPass, b: Blocking) -> int:
    return b.columns * sum(item_size(_held_as(node)) for node in p.along(p.c.pairs.inner))


class BlockPairs:
    """A block's `rows`. The columns' values start at `place` in shared memory."""

    def __init__(
        self, emit: CudaEmitter, p: ChainPass, b: Blocking, rows: Span, place: int
    ) -> None:
        self._emit, self._b, self.batch, self.rows = emit, b, p.c.pairs.batch, rows
        self._of_rows: dict[Node, Registers] = {}
        held = {
            node: Registers(emit, node.dtype, b.strip // 8) for node in p.along(p.c.pairs.outer)
        }
        with self.each_row() as row:
            for node, registers in held.items():
                registers[row] = node
        self._of_rows, self._of_columns = held, dict[Node, int]()
        for node in p.along(p.c.pairs.inner):
            self._of_columns[node] = place
            place += b.columns * item_size(_held_as(node))

    def offset(self, row: Node) -> Node:
        """Return where in the block one of the thread's rows is."""
        return OWN_WARP * self._b.strip + row_of(row)

    @contextmanager
    def each_row(self) -> Iterator[Node]:
        with self._emit.unrolled(self._b.strip // 8) as row:
            self.rows.enter_nearest(self._emit, self.offset(row))
            self._emit.bind_all({node: held[row] for node, held in self._of_rows.items()})
            yield row

    @contextmanager
    def each_slot(self, tile: Span, whole: bool) -> Iterator[Node]:
        with self._emit.unrolled(self._b.columns // QUAD // 2) as pair:
            held = self._recalled(column_of(2 * pair), 2)
            with self._emit.unrolled(2) as own:
                (tile.enter if whole else tile.enter_nearest)(self._emit, column_of(2 * pair + own))
                self._bind(held, own)
                yield 2 * pair + own

    def enter_column(self, tile: Span, column: Node) -> None:
        tile.enter(self._emit, column)
        self._bind(self._recalled(column, 1), 0)

    @contextmanager
    def sharing_columns(self, tile: Span) -> Iterator[None]:
        """Share the columns' values after the body, which hides their loads and has a barrier."""
        emit, turns = self._emit, max(self._b.columns // self._b.threads, 1)
        reads = {read: Registers(emit, read.dtype, turns, 0) for read in loads(self._of_columns)}
        if not reads:
            yield
            return
        with self._own_columns(tile, turns) as (turn, _):
            for read, held in reads.items():
                held[turn] = read
        yield
        with self._own_columns(tile, turns) as (turn, column):
            emit.bind_all({read: held[turn] for read, held in reads.items()})
            for node, place in self._of_columns.items():
                held = Registers(emit, _held_as(node), 1, node)
                emit.do("keep<1>", held.pointer(), column * item_size(held.dtype) + place)
        emit.do("barrier")

    @contextmanager
    def _own_columns(self, tile: Span, turns: int) -> Iterator[tuple[Node, Node]]:
        emit, b = self._emit, self._b
        with (
            emit.unrolled(turns) as turn,
            emit.when((column := turn * b.threads + OWN) < b.columns),
        ):
            emit.forget(*self.batch)
            tile.enter_nearest(emit, column)
            yield turn, column

    def _recalled(self, column: Node, count: int) -> dict[Node, Registers]:
        held = {node: Registers(self._emit, _held_as(node), count) for node in self._of_columns}
        if held:
            self._emit.do("keep_order")  # Read all at once, they would not fit in registers.
        for node, own in held.items():
            place = column * item_size(own.dtype) + self._of_columns[node]
            self._emit.do(f"recall<{count}>", own.pointer(), place)
        return held

    def _bind(self, held: Mapping[Node, Registers], index: Node | int) -> None:
        self._emit.bind_all({node: cast(own[index], node.dtype) for node, own in held.items()})
