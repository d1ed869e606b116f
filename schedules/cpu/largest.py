"""Top-k, with whole rows for each thread."""

from collections.abc import Mapping

import numpy as np

from tvmops.ir.graph import (
    TRUE,
    Node,
    Operand,
    apply,
    bits_as,
    cast,
    ceil_div,
    const,
    maximum,
    minimum,
    select,
    times,
)
from tvmops.ir.nest import Nest, Store
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import THREAD, THREADS, CpuEmitter
from tvmops.schedules.cpu.math_series import FORMATS
from tvmops.schedules.cpu.product.boxes import Box, panel
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.emitter import Variable, iota
from tvmops.schedules.largest import Heap

_LONGEST = 2048  # In a longer row, so few elements reach the heap that it is faster.
_MOST_ROUNDS = 64  # More take as long as the fixed work of a radix sort.
_HEAP_SHARE = 512  # A heap is faster for up to one element in so many.
_LEADING = 11  # Bits. For a float32, the sign, the exponent and two more.


def _ends(integer: str) -> tuple[Node, Node]:
    return const(np.iinfo(integer).min, integer), const(np.iinfo(integer).max, integer)


def _key(term: Node) -> Node:
    """Return an integer that is in the order of the terms. No float's is the lowest."""
    if "float" not in term.dtype:
        return term
    bits = bits_as(term, FORMATS[term.dtype].integer)
    lowest, highest = _ends(bits.dtype)
    return select(apply("isnan", term), highest, select(bits < 0, lowest - bits, bits))


def by_rounds(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    """Each round takes the largest element out of a copy of the row, with no branch."""
    (store,), lanes = nest.stores, machine.lanes
    (term, along, rank), rows = store.value.args, store.axes[:-1]
    if "float" not in term.dtype:
        return None
    key, sizes = _key(term), [own.extent for own in rows]
    integer, (gone, highest) = key.dtype, _ends(key.dtype)
    keys = panel("@keys", integer, const(1), minimum(along.extent, _LONGEST))

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_point(rows, number)
        with Box.of(along).vectors(emit, lanes) as at:
            assert emit.span
            emit.fill(keys.buffer, keys.at(0, at), select(emit.span.fresh(), key, gone), lanes)
        with emit.loop(rank.extent, "round") as turn:
            best, start = Variable(emit, gone, lanes), Variable(emit, const(0, integer), lanes)
            with emit.loop(ceil_div(along.extent, lanes), "vector") as vector:
                new, old = emit.read(keys.buffer, keys.at(0, vector * lanes), lanes), best.get()
                start.set(select(old < new, cast(vector * lanes, integer), start.get()))
                best.set(maximum(old, new))
            wins = (found := best.get()).equals(emit.fold("max", found))
            places = select(wins, start.get() + iota(lanes, integer), highest)
            place = cast(emit.fold("min", places), INDEX)
            emit.write(keys.buffer, keys.at(0, place), gone, 1)
            emit.bind(rank, turn)
            emit.store(Store(store.buffer, store.axes, place))

    work = times(sizes) * along.extent * rank.extent
    few = rank.extent <= _MOST_ROUNDS
    return Schedule(along.extent <= _LONGEST, [Step(times(sizes), work, task)], few)


def by_radix(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    """A histogram of the leading bits drops most of the row, and a radix sort orders the rest."""
    (store,), lanes = nest.stores, machine.lanes
    (term, along, rank), rows = store.value.args, store.axes[:-1]
    key, sizes, length = ~_key(term), [own.extent for own in rows], along.extent
    keys, places = (panel("@sorted", kind, const(2), length) for kind in (key.dtype, INDEX))
    counts, bits = panel("@counts", INDEX, const(1), const(2**_LEADING)), np.iinfo(key.dtype).bits

    def key_at(emit: CpuEmitter, half: Operand, at: Node) -> Node:
        return emit.read(keys.buffer, keys.at(half, at))

    def put(emit: CpuEmitter, half: Operand, at: Node, *entry: Node) -> None:
        for array, value in zip((keys, places), entry, strict=True):
            emit.write(array.buffer, array.at(half, at), value, 1)

    def digit(own: Node, shift: Operand, width: int) -> Node:
        sign = select(const(bits - width).equals(shift), 2 ** (width - 1), 0)
        return ((cast(own, INDEX) >> shift) + sign) & (2**width - 1)

    def next_place(emit: CpuEmitter, bucket: Node) -> Node:
        old = emit.read(counts.buffer, counts.at(0, bucket))
        emit.write(counts.buffer, counts.at(0, bucket), old + 1, 1)
        return old

    def find_starts(
        emit: CpuEmitter, half: Operand, size: Node, shift: Operand, width: int
    ) -> None:
        with emit.loop(2**width // lanes) as vector:
            emit.fill(counts.buffer, counts.at(0, vector * lanes), const(0), lanes)
        with emit.loop(size) as at:
            next_place(emit, digit(key_at(emit, half, at), shift, width))
        total = Variable(emit, const(0))
        with emit.loop(2**width) as bucket:
            start, count = total.get(), emit.read(counts.buffer, counts.at(0, bucket))
            emit.write(counts.buffer, counts.at(0, bucket), start, 1)
            total.set(start + count)

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_point(rows, number)
        with Box.of(along).vectors(emit, lanes) as at:
            emit.fill(keys.buffer, keys.at(0, at), key, lanes)
        find_starts(emit, 0, length, bits - _LEADING, _LEADING)
        kept = Variable(emit, const(0))
        with emit.loop(length) as at:
            own, end = key_at(emit, 0, at), kept.get()
            put(emit, 0, end, own, at)
            better = emit.read(counts.buffer, counts.at(0, digit(own, bits - _LEADING, _LEADING)))
            kept.set(end + select(better < rank.extent, 1, 0))
        with emit.loop(bits // 8, "byte") as byte:
            half, size = byte % 2, kept.get()
            find_starts(emit, half, size, byte * 8, 8)
            with emit.loop(size) as at:
                own, place = key_at(emit, half, at), emit.read(places.buffer, places.at(half, at))
                put(emit, 1 - half, next_place(emit, digit(own, byte * 8, 8)), own, place)
        with Box.of(rank).vectors(emit, lanes) as at:
            emit.store(
                Store(store.buffer, store.axes, emit.read(places.buffer, places.at(0, at), lanes))
            )

    step = Step(times(sizes), times(sizes) * length * lanes, task)
    return Schedule(TRUE, [step], rank.extent * _HEAP_SHARE > length)


def by_heap(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    """It passes over each vector in which nothing beats the least that is kept."""
    heap, lanes = Heap.of(nest, THREADS), machine.lanes
    rows, length = nest.stores[0].axes[:-1], heap.along.extent
    sizes = [own.extent for own in rows]

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_point(rows, number)
        heap.begin(emit, THREAD)
        with emit.loop(ceil_div(length - heap.k, lanes), "vector") as turn:
            start = heap.k + turn * lanes
            count, least = minimum(length - start, lanes), heap.get(emit, THREAD, const(0))[0]
            found = Variable(emit, const(0))
            with emit.scope():
                emit.enter(span := Span(heap.along, start, lanes, count=count))
                found.set(select(apply("any", span.fresh() & ~(heap.term <= least)), count, 0))
            heap.offer(emit, THREAD, start, found.get())
        heap.finish(emit, THREAD)

    tasks = select(heap.k > 0, times(sizes), 0)
    return Schedule(TRUE, [Step(tasks, times(sizes) * (length + heap.k * 64), task)])
