"""Sees a group of axes as one flat run, and walks a span of it in chunks of neighbours."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Node,
    cast,
    const,
    in_range,
    loads,
    maximum,
    minimum,
    select,
    times,
)
from tvmops.ir.indexing import unravelled
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.schedules.cuda.emitter import CudaEmitter, Registers, small, storage, widened
from tvmops.schedules.emitter import Variable
from tvmops.schedules.memory import in_bounds, runs_along

LONGEST_RUN = 2**30  # Of several axes, whose places are divided in 32 bits.


@dataclass(frozen=True)
class Run:
    """The points of some axes in row-major order. An axis ends at its entry in `lengths`."""

    axes: tuple[Node, ...]
    lengths: tuple[Node, ...]

    @staticmethod
    def of(axes: Sequence[Node], limits: Mapping[Node, Node] | None = None) -> "Run":
        ends = limits or {}
        return Run(tuple(axes), tuple(maximum(ends[a], 0) if a in ends else a.extent for a in axes))

    @property
    def size(self) -> Node:
        return times(self.lengths)

    @property
    def most(self) -> Node:
        """The size with no axis cut short, which the host knows."""
        return times(axis.extent for axis in self.axes)

    def span(self, number: Node, most: int) -> "Span":
        """Return one of its successive spans of `most` points. Those past the end are empty."""
        whole, number = small(self.size // most), small(number)
        count = select(
            number < whole, most, select(number.equals(whole), small(self.size % most), 0)
        )
        return Span(self, cast(number, INDEX) * most, count)

    def indices(self, place: Node) -> list[Node]:
        if len(self.axes) == 1:
            return [place]
        return unravelled(small(place), [small(maximum(length, 1)) for length in self.lengths])

    def enter(self, emit: CudaEmitter, indices: Sequence[Node]) -> None:
        emit.bind_all({axis: cast(at, INDEX) for axis, at in zip(self.axes, indices, strict=True)})


@dataclass(frozen=True)
class Span:
    """`count` points of a run, from `start`. Offsets into it have 32 bits."""

    run: Run
    start: Node
    count: Node

    def indices(self, offset: Node) -> list[Node]:
        return self.run.indices(self.start + cast(offset, INDEX))

    def enter(self, emit: CudaEmitter, offset: Node) -> None:
        self.run.enter(emit, self.indices(offset))

    def enter_nearest(self, emit: CudaEmitter, offset: Node) -> None:
        """Past its end, take its last point, so that nothing is read outside an array."""
        self.enter(emit, minimum(offset, self.count - 1))


def streams(value: Node, along: Run) -> list[Node]:
    """List the loads that a chunk of the run takes in one access."""
    found = (read for read in loads([value]) if not read.data.interleaved)
    return [read for read in found if runs_along(read, along.axes[-1])]


@contextmanager
def chunks(
    emit: CudaEmitter,
    value: Node,
    lines: Span,
    along: Span,
    shape: tuple[int, int],
    place: Callable[[Node], tuple[Node, Node]],
) -> Iterator[tuple[Node, Registers]]:
    """Repeat the body for `shape[0]` chunks of `shape[1]` values, which are 0 outside the spans.

    `place` gives a chunk's offsets in the two. All the wide loads start before any is used. The
    chunk's number may index registers if the value has such loads, or there is one chunk.
    """
    (count, size), reads = shape, streams(value, along.run)
    # Left unset, these would count as in use from the kernel's start.
    held = {read: Registers(emit, storage(read.data), count * size, 0) for read in reads}
    loaded = Registers(emit, BOOL, count, FALSE) if reads else None
    if loaded:
        with emit.unrolled(count) as number:
            line, at = place(number)
            in_a_row = along.indices(at)[-1]
            in_a_row = in_a_row + size <= cast(along.run.lengths[-1], in_a_row.dtype)
            with emit.when((line < lines.count) & (at + size <= along.count) & in_a_row):
                lines.enter(emit, line)
                along.enter(emit, at)
                with emit.when(_inside(reads, size)):
                    loaded[number] = TRUE
                    for read, to in held.items():
                        source = emit.pointer(read.data, read.args)
                        emit.do(f"load<{size}>", to.pointer(number * size), source)
    with emit.loop(small(count), unrolled=bool(reads) or count == 1) as number:
        (line, at), found = place(number), Registers(emit, value.dtype, size, 0)
        whole = loaded[number] if loaded else FALSE
        if loaded:
            with emit.when(whole):
                lines.enter(emit, line)
                *leading, last = along.indices(at)
                with emit.unrolled(size) as step:
                    along.run.enter(emit, [*leading, last + cast(step, last.dtype)])
                    for read, own in held.items():
                        emit.bind(read, widened(own[number * size + step], read.data, read.dtype))
                    found[step] = value
        with emit.when(~whole & (line < lines.count) & (at < along.count)):
            lines.enter(emit, line)
            _gather(emit, value, along, at, found, unrolled=not reads)
        yield number, found


def _inside(reads: Sequence[Node], size: int) -> Node:
    inside = TRUE
    for read in reads:
        last = read.args[-1] + (size - 1)
        inside &= in_bounds(read.data, read.args) & in_range(last, read.data.shape[-1])
    return inside


def _gather(
    emit: CudaEmitter, value: Node, along: Span, at: Node, to: Registers, unrolled: bool
) -> None:
    """Count through the indices as an odometer does, which takes no division, and stays inside."""
    counters = [Variable(emit, index) for index in along.indices(at)]
    with emit.loop(small(to.count), unrolled=unrolled) as step:
        indices, carries = [counter.get() for counter in counters], TRUE
        along.run.enter(emit, indices)
        element = select(at + step < along.count, value, 0)
        if unrolled:
            to[step] = element
        else:
            to.put(step, element)
        for counter, index, length in list(zip(counters, indices, along.run.lengths, strict=True))[
            ::-1
        ]:
            wraps = carries & (index + 1 >= cast(length, index.dtype))
            counter.set(select(wraps, const(0, index.dtype), select(carries, index + 1, index)))
            carries = wraps
