"""Top-k, with whole rows for each thread."""

from collections.abc import Mapping

import numpy as np

from tvmops.ir.graph import (
    TRUE,
    Node,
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
from tvmops.ir.indexing import unravelled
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


def by_rounds(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    """Each round takes the largest element out of a copy of the row, with no branch."""
    (store,), lanes = nest.stores, machine.lanes
    (term, along, rank), rows = store.value.args, store.axes[:-1]
    if "float" not in term.dtype:
        return None
    integer, sizes = FORMATS[term.dtype].integer, [own.extent for own in rows]
    gone, highest = (const(end, integer) for end in (np.iinfo(integer).min, np.iinfo(integer).max))
    bits = bits_as(term, integer)  # As integers, these keys are in the order of the floats.
    key = select(apply("isnan", term), highest, select(bits < 0, gone - bits, bits))
    keys = panel("@keys", integer, const(1), minimum(along.extent, _LONGEST))

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_all(dict(zip(rows, unravelled(number, sizes), strict=True)))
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
    return Schedule(along.extent <= _LONGEST, [Step(times(sizes), work, task)])


def by_heap(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    """It passes over each vector in which nothing beats the least that is kept."""
    heap, lanes = Heap.of(nest, THREADS), machine.lanes
    rows, length = nest.stores[0].axes[:-1], heap.along.extent
    sizes = [own.extent for own in rows]

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_all(dict(zip(rows, unravelled(number, sizes), strict=True)))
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
