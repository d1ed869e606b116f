"""A team of threads walks a stretch of an axis, in chunks that move as 16-byte loads and stores.

Chunks are aligned in memory, not in the row, so any row length gets them. The few elements before
the first chunk and after the last move one at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    cast,
    ceil_div,
    const,
    loads,
    minimum,
    select,
    substitute,
    walk,
)
from tvmops.ir.nest import Store
from tvmops.ir.ranges import impossible
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.cuda.emitter import (
    SMALL,
    THREAD,
    THREADS,
    WORD_BYTES,
    CudaEmitter,
    Registers,
    narrowed,
    on_host,
    storage,
    widened,
)
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.memory import in_bounds, runs_along

TILE_BYTES = 64  # What a thread has in flight at once: enough to hide the memory's latency.
TILE_ELEMENTS = 16  # With more, a plain loss needs over 64 registers, and two blocks no longer fit.
LONGEST_STRETCH = 1 << 30  # Of adjacent elements.


@dataclass(frozen=True)
class AccessPlan:
    """The loads and stores that run along the last of `axes`, and how they are cut up."""

    axes: tuple[Node, ...]
    stores: Sequence[Store]
    adjacent: bool = True
    tile_bytes: int | None = None

    @cached_property
    def streams(self) -> list[Node]:
        """The loads that run along the axes, perhaps shifted, and need no test of their range."""
        return [read for read in loads(store.value for store in self.stores) if self._streams(read)]

    def _streams(self, read: Node) -> bool:
        if read.axes != set(self.axes) or not runs_along(read, self.axes[-1]):
            return False
        return (inside := in_bounds(read.data, read.args)) is TRUE or impossible(~inside)

    @cached_property
    def places(self) -> list[tuple[Buffer, tuple[Node, ...]]]:
        """Each array that moves in chunks, with its indices."""
        written = [(store.buffer, store.axes) for store in self.stores if store.axes == self.axes]
        return [(stream.data, stream.args) for stream in self.streams] + written

    @cached_property
    def chunk(self) -> int:
        """The elements in a chunk."""
        sizes = [item_size(buffer.dtype) for buffer, _ in self.places if self.adjacent]
        return WORD_BYTES // min(sizes, default=WORD_BYTES)

    @cached_property
    def chunk_bytes(self) -> int:
        """The bytes that are read for a chunk."""
        return sum(self.chunk * item_size(stream.data.dtype) for stream in self.streams)

    @cached_property
    def tile(self) -> int:
        """The chunks that a thread loads before it computes."""
        if self.tile_bytes:
            return max(self.tile_bytes // max(self.chunk_bytes, WORD_BYTES), 1)
        wide = any(store.value.dtype == "float64" for store in self.stores)
        elements = TILE_ELEMENTS // 4 if wide else TILE_ELEMENTS
        if not self.adjacent:  # Each element then has an address of its own to hold.
            elements //= 2
        return max(min(TILE_BYTES // max(self.chunk_bytes, 1), elements // self.chunk), 1)


class RowTile:
    """One thread's share of [begin, end), which its team walks together.

    If `resident` holds, the first pass leaves each chunk in shared memory for the later ones.
    A thread reads back only what it wrote, so that needs no barrier.
    """

    def __init__(
        self,
        emit: CudaEmitter,
        access: AccessPlan,
        bounds: tuple[Node, Node],
        team: ThreadGroup,
        resident: Node | None = None,
    ) -> None:
        self._emit, self._access, self._resident, self._passes = emit, access, resident, 0
        self._small = SMALL if access.adjacent else INDEX
        self._team = cast(on_host(team.size), self._small)
        self._lane = cast(team.lane, self._small)
        self._begin, length = bounds[0], cast(bounds[1] - bounds[0], self._small)
        self._head = const(0, self._small)
        if access.chunk > 1:
            first = self._in_memory(*access.places[0], const(0))
            ahead = emit.ask("until_aligned", SMALL, first)
            self._head = minimum(ahead, length)
        self._chunks = (length - self._head) // access.chunk
        self._loose = length - self._chunks * access.chunk

    def reduce(self, fold: Fold, needed: Node = TRUE) -> None:
        """Give `fold` this thread's elements."""
        with self._emit.when(needed):
            with self._tiles(self._access.streams, self._passes > 0) as (first, registers):
                fold.take(partial(self._each_in_tile, first, registers))
            with self._loose_elements() as column:
                fold.take(partial(self._at, column))
        self._passes += 1

    def store(self, stores: Sequence[Store], reduced: bool = True) -> None:
        """Compute and write this thread's elements. A row that was not `reduced` was not kept."""
        emit, access = self._emit, self._access
        used, kept = walk((store.value for store in stores), emit), reduced and self._passes > 0
        with (
            self._tiles([s for s in access.streams if s in used], kept) as (first, registers),
            self._chunks_of_tile(first) as (place, start),
        ):
            results = [self._registers(store.buffer, 1) for store in stores]
            with self._elements(place, start, registers) as step:
                for store, result in zip(stores, results, strict=True):
                    result[step] = narrowed(store.value, store.buffer)
            for store, result in zip(stores, results, strict=True):
                with emit.when(emit.is_given(store.buffer)):
                    target = self._in_memory(store.buffer, store.axes, start)
                    emit.do(f"store<{access.chunk}>", target, result.pointer())
        with self._loose_elements() as column:
            self._at(column, lambda: emit.store(*stores))

    @contextmanager
    def _tiles(
        self, streams: Sequence[Node], kept: bool
    ) -> Iterator[tuple[Node, dict[Node, Registers]]]:
        """Loop over the tiles. Yield the thread's count of earlier chunks, and the registers."""
        emit, tile = self._emit, self._access.tile
        with emit.stride(self._lane, self._chunks, self._team * tile) as (number, _):
            registers = {stream: self._registers(stream.data, tile) for stream in streams}
            first = number * tile
            if self._resident is None or not kept:
                self._move(first, registers, "load")
            else:
                for condition, move in ((self._resident, "recall"), (~self._resident, "load")):
                    with emit.when(condition):
                        self._move(first, registers, move)
            if self._resident is not None and not self._passes:
                with emit.when(self._resident):
                    self._move(first, registers, "keep")
            yield first, registers

    def _move(self, first: Node, registers: dict[Node, Registers], move: str) -> None:
        """Load a tile from global memory, keep it in shared memory, or recall it from there."""
        emit, access = self._emit, self._access
        with self._chunks_of_tile(first) as (place, start):
            before = 0
            for stream in access.streams:
                size = access.chunk * item_size(stream.data.dtype)
                if stream in registers:
                    held = registers[stream].pointer(place * access.chunk)
                    threads, thread = (cast(node, self._small) for node in (THREADS, THREAD))
                    slot = ((first + place) * access.chunk_bytes + before) * threads + thread * size
                    name = "load_aligned" if move == "load" and not before else move
                    source = (
                        self._in_memory(stream.data, stream.args, start) if move == "load" else slot
                    )
                    emit.do(f"{name}<{access.chunk}>", held, source)
                before += size

    @contextmanager
    def _chunks_of_tile(self, first: Node) -> Iterator[tuple[Node, Node]]:
        """Yield each chunk's place in the tile, and how far into the stretch it starts."""
        with self._emit.loop(
            const(self._access.tile, self._small), "chunk", unrolled=True
        ) as place:
            number = (first + place) * self._team + self._lane
            with self._emit.when(number < self._chunks):
                yield place, self._head + number * self._access.chunk

    @contextmanager
    def _elements(
        self, place: Node, start: Node, registers: dict[Node, Registers]
    ) -> Iterator[Node]:
        emit, access = self._emit, self._access
        with emit.loop(const(access.chunk, self._small), "element", unrolled=True) as step:
            emit.enter(access.axes[-1], self._begin, start + step)
            for stream, held in registers.items():
                stored = held[place * access.chunk + step]
                emit.bind(stream, widened(stored, stream.data, stream.dtype))
            yield step

    def _each_in_tile(
        self, first: Node, registers: dict[Node, Registers], body: Callable[[], None]
    ) -> None:
        with self._chunks_of_tile(first) as (place, start), self._elements(place, start, registers):
            body()

    @contextmanager
    def _loose_elements(self) -> Iterator[Node]:
        count = self._loose if self._access.chunk > 1 else const(0, self._small)
        with self._emit.stride(self._lane, count, self._team) as (_, i):
            yield i + select(i < self._head, 0, self._chunks * self._access.chunk)

    def _at(self, column: Node, body: Callable[[], None]) -> None:
        with self._emit.scope():
            self._emit.enter(self._access.axes[-1], self._begin, column)
            body()

    def _registers(self, buffer: Buffer, chunks: int) -> Registers:
        name = f"{buffer.name.lstrip('@')}_held"
        return Registers(self._emit, storage(buffer), chunks * self._access.chunk, name=name)

    def _in_memory(self, buffer: Buffer, indices: tuple[Node, ...], start: Node) -> Any:
        column = {self._access.axes[-1]: self._begin + cast(start, INDEX)}
        return self._emit.pointer(buffer, (*indices[:-1], substitute(indices[-1], column)))


def shared_bytes(access: AccessPlan, team: ThreadGroup) -> Node:
    """Return the shared memory in which a block can keep its rows."""
    chunks = access.axes[-1].extent // access.chunk
    return ceil_div(chunks, team.size) * team.threads * access.chunk_bytes
