"""A scatter: whole rows are sorted by destination and then added, and single terms go in turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tvmops.ir.factors import unmasked
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    axes_of,
    ceil_div,
    const,
    loads,
    minimum,
    select,
    substitute,
    times,
)
from tvmops.ir.indexing import has_unit_step, unravelled
from tvmops.ir.nest import Nest, Store
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.product.boxes import Box, panel
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.memory import in_bounds
from tvmops.schedules.scatter import Scatter

_STRIP = 1024  # Columns in a task.
_AHEAD = 8  # Terms. Their rows lie anywhere, so the processor cannot fetch them ahead by itself.
_FEWEST_COLUMNS = 4  # With fewer, sorting costs more than vectors save.


def by_rows(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    """A counting sort lists each destination's terms in order. Threads share the destinations."""
    s, lanes = Scatter.of(nest), machine.lanes
    last = len(s.indices) - 1
    if (column := s.direct.get(last)) is None or any(column in i.axes for i in s.indices[:last]):
        return None
    sources = [own for own in s.axes if own is not column]
    sizes, (key, keys) = [own.extent for own in sources], s.number(range(last))
    ends, order = (
        Buffer(name, INDEX, (n + 1,), True, scratch=True)
        for name, n in (("@ends", keys), ("@order", times(sizes)))
    )
    sums, strips = (
        panel("@sums", s.wide, const(1), minimum(column.extent, _STRIP)),
        ceil_div(column.extent, _STRIP),
    )

    @contextmanager
    def each_source(emit: CpuEmitter) -> Iterator[Node]:
        with Box.of(*sources).points(emit) as number:
            emit.bind(column, const(0))
            with emit.when(in_bounds(s.buffer, s.indices)):
                yield number

    def sort(emit: CpuEmitter, _: Node) -> None:
        with emit.loop(keys + 1) as at:
            emit.write(ends, at, const(0), 1)
        with each_source(emit):
            emit.write(ends, key + 1, emit.read(ends, key + 1) + 1, 1)
        with emit.loop(keys) as at:
            emit.write(ends, at + 1, emit.read(ends, at) + emit.read(ends, at + 1), 1)
        with each_source(emit) as number:  # This moves each destination's start on to its end.
            place = emit.read(ends, key)
            emit.write(order, place, number, 1)
            emit.write(ends, key, place + 1, 1)

    def go_to(emit: CpuEmitter, place: Node) -> None:
        emit.bind_point(sources, emit.read(order, place))

    def fetch_ahead(emit: CpuEmitter, place: Node, box: Box) -> None:
        """What says where a row is goes first, and then the row."""
        reads, final = loads([s.term]), emit.read(ends, keys - 1) - 1
        with emit.scope():
            go_to(emit, minimum(place + 3 * _AHEAD, final))
            for read in (r for r in reads if r.axes and column not in r.axes and not loads(r.args)):
                emit.prefetch(read.data, read.args, const(0), 1)
        with emit.scope():
            go_to(emit, minimum(place + _AHEAD, final))
            with box.vectors(emit, lanes):
                for read in (r for r in reads if r.args[-1:] == (column,)):
                    emit.prefetch(read.data, read.args, const(0), lanes)

    def add(emit: CpuEmitter, number: Node) -> None:
        own, start = number // strips, number % strips * _STRIP
        box = Box((column,), (start,), (minimum(column.extent - start, _STRIP),))
        first, end = (
            select(own > 0, emit.read(ends, own - select(own > 0, 1, 0)), 0),
            emit.read(ends, own),
        )
        with emit.loop(ceil_div(box.size, lanes)) as vector:
            emit.fill(sums.buffer, sums.at(0, vector * lanes), const(0, s.wide), lanes)
        with emit.loop(end - first, "term") as turn:
            fetch_ahead(emit, first + turn, box)
            go_to(emit, first + turn)
            emit.hoist([s.term], column)
            with box.vectors(emit, lanes) as at:
                total = emit.read(sums.buffer, sums.at(0, at), lanes) + s.wide_term
                emit.fill(sums.buffer, sums.at(0, at), total, lanes)
        with box.vectors(emit, lanes) as at:
            point = *unravelled(own, s.buffer.shape[:last]), column
            emit.store(Store(s.buffer, point, emit.read(sums.buffer, sums.at(0, at), lanes)))

    steps = [
        Step(const(1), const(1), sort),
        Step(keys * strips, (times(sizes) + keys) * column.extent, add),
    ]
    return Schedule(TRUE, steps, column.extent >= _FEWEST_COLUMNS)


def in_turn(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    """Threads share the axes that are apart, and each adds up its own part of the destination."""
    s, lanes = Scatter.of(nest), machine.lanes
    places = [place for place in range(len(s.indices)) if place not in s.direct]
    size, sizes = s.number(places)[1], [own.extent for own in s.apart]
    sums = panel("@sums", s.wide, const(1), size + 2 * lanes).part(0, lanes)
    # The terms of a window go to neighbours, a vector at a time.
    steps = {a: has_unit_step(s.key, a) for a in s.axes if a not in s.apart}
    shared = unmasked(s.term)[1].axes  # Its value is worked out once for the other axes.
    terms = Box.of(*sorted(steps, key=lambda own: (steps[own], own not in shared)))
    width = lanes if any(steps.values()) else 1
    own = axes_of((s.buffer.shape[place] for place in places), s.axes)
    point = tuple(
        (s.direct | dict(zip(places, own, strict=True)))[n] for n in range(len(s.indices))
    )
    box = Box.of(*own)

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_point(s.apart, number)
        with emit.loop(ceil_div(box.size, lanes)) as vector:
            emit.fill(sums.buffer, sums.at(0, vector * lanes), const(0, s.wide), lanes)
        with terms.vectors(emit, width) if width > 1 else terms.points(emit):
            span = emit.span
            key = substitute(s.key, {span.axis: span.start}) if span else s.key
            term = select(span.fresh(), s.wide_term, 0) if span else s.wide_term
            emit.value(term)  # Before the test, so that its parts can leave the loops.
            with emit.when((key > -width) & (key < size)):  # A term that misses is 0.
                total = emit.read(sums.buffer, sums.at(0, key), width) + term
                if span:
                    emit.fill(sums.buffer, sums.at(0, key), total, width)
                else:
                    emit.write(sums.buffer, sums.at(0, key), total, 1)
        with box.vectors(emit, lanes) if own else box.points(emit) as at:
            emit.store(
                Store(s.buffer, point, emit.read(sums.buffer, sums.at(0, at), lanes if own else 1))
            )

    work = times(axis.extent for axis in s.axes) * lanes + times(s.buffer.shape)
    return Schedule(TRUE, [Step(times(sizes), work, task)])
