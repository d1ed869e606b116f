"""A product that memory bounds: the large side goes through registers once, beside a few points.

A warp takes one part of the sum. If the large side lies along the sum, its lanes share one point's
terms. Otherwise each lane has a chunk of points, and a few lanes share those points' terms.
"""

from functools import partial

from tvmops.ir.graph import (
    TRUE,
    Node,
    apply,
    cast,
    ceil_div,
    const,
    loads,
    maximum,
    minimum,
    select,
)
from tvmops.ir.indexing import unravelled
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.cuda.emitter import (
    LANE,
    OWN_WARP,
    WARP,
    WORD_BYTES,
    CudaEmitter,
    Registers,
    on_host,
    small,
)
from tvmops.schedules.cuda.product.problem import Parts, Problem
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.thread_group import over_lanes
from tvmops.schedules.cuda.tiles.panels import PanelSource
from tvmops.schedules.cuda.tiles.spans import Span, chunks, streams
from tvmops.schedules.emitter import Variable

_FEW = 4  # Points of the small side that share each load.
_WARPS = 4
_ENOUGH_WARPS = 4096
_LANE_TERMS = 256  # That a lane adds one after another. This bounds the error.
_LONGEST_CHUNK = 8
_BYTES_IN_FLIGHT = 64  # A lane's: enough to hide the memory's latency.


class Streamed:
    def __init__(self, problem: Problem, few: PanelSource, many: PanelSource) -> None:
        self._p, self._few, self._many = problem, few, many
        sizes = [item_size(read.data.dtype) for read in streams(many.value, many.along)]
        self._chunk = min(WORD_BYTES // min(sizes, default=4), _LONGEST_CHUNK)
        unrolls = sizes and (streams(few.value, few.terms) or not many.along_sum)
        self._in_flight = max(_BYTES_IN_FLIGHT // (self._chunk * sum(sizes)), 1) if unrolls else 1
        self._rows = _FEW if few.points.axes else 1
        self._across, self._slots = (1, 1) if many.along_sum else (8, self._chunk)
        self._depth = WARP // self._across * self._in_flight * self._chunk // self._slots
        groups = (
            ceil_div(many.points.most, self._across * self._slots),
            ceil_div(few.points.most, self._rows),
        )
        self._counts = problem.batches, *groups

    @property
    def _warps(self) -> Node:
        return self._counts[0] * self._counts[1] * self._counts[2]

    @property
    def parts(self) -> Node:
        terms = self._p.terms.most
        wanted = minimum(_ENOUGH_WARPS // maximum(self._warps, 1), terms // (4 * self._depth))
        return maximum(maximum(ceil_div(terms, WARP // self._across * _LANE_TERMS), wanted), 1)

    def launch(self, parts: Parts) -> Launch:
        tasks = ceil_div(self._warps * parts.count, _WARPS)
        # Blocks that share a multiprocessor's registers. Further arrays need more for each.
        threads, blocks = _WARPS * WARP, 3 if len(loads([self._p.f.term])) <= 2 else 2
        task = partial(self._task, parts)
        return Launch(tasks, const(threads), task, most_threads=blocks * threads)

    def _task(self, parts: Parts, emit: CudaEmitter, number: Node) -> None:
        p, slots, width = self._p, self._slots, self._across * self._slots
        warp, counts = number * _WARPS + cast(OWN_WARP, INDEX), (parts.count, *self._counts)
        part, point, across, down = unravelled(warp, list(map(on_host, counts)))
        with emit.when(part < on_host(parts.count)):
            p.enter(emit, point)
            rows = self._few.points.span(down, self._rows)
            columns = self._many.points.span(across, width)
            share, own = p.share(part, parts.count, self._depth), LANE % self._across * slots
            with emit.when((rows.count > 0) & (columns.count > 0)):
                sums = Registers(emit, p.c.total.dtype, self._rows * slots, 0)
                with emit.rolled(share[1]) as turn:
                    terms = p.terms.span(share[0] + turn, self._depth)
                    (self._dots if self._many.along_sum else self._axpy)(
                        emit, sums, rows, columns, terms
                    )
                with emit.unrolled(sums.count) as index:
                    sums[index] = over_lanes(emit, "sum", sums[index], WARP, self._across)

                def enter(index: Node) -> None:
                    rows.enter_nearest(emit, index // slots)
                    columns.enter_nearest(emit, own + index % slots)

                with emit.when(self._across > LANE):
                    if p.f.mask is not TRUE:
                        p.mend(emit, sums, enter, share, self._depth)
                    with (
                        emit.rolled(rows.count * slots) as index,
                        emit.when(own + index % slots < columns.count),
                    ):
                        places = [
                            s.start + cast(at, INDEX)
                            for s, at in ((rows, index // slots), (columns, own + index % slots))
                        ]
                        order = 1 if self._few is p.left else -1
                        parts.write(emit, (part, point, *places[::order]), sums.pick(index))

    def _dots(
        self, emit: CudaEmitter, sums: Registers, rows: Span, columns: Span, terms: Span
    ) -> None:
        size, shape = self._chunk, (self._in_flight, self._chunk)

        def place(line: Node, number: Node) -> tuple[Node, Node]:
            return line, (number * WARP + LANE) * size

        large = Registers(emit, sums.dtype, self._in_flight * size)
        many = chunks(emit, self._many.value, columns, terms, shape, partial(place, small(0)))
        with many as (number, values), emit.unrolled(size) as k:
            large[number * size + k] = values[k]
        with emit.rolled(rows.count) as row:
            total = Variable(emit, sums.pick(row))
            few = chunks(emit, self._few.value, rows, terms, shape, partial(place, row))
            with few as (number, values), emit.unrolled(size) as k:
                total.set(apply("fma", values[k], large[number * size + k], total.get()))
            sums.put(row, total.get())

    def _axpy(
        self, emit: CudaEmitter, sums: Registers, rows: Span, columns: Span, terms: Span
    ) -> None:
        size, shape = self._chunk, (self._in_flight, self._chunk)

        def place(number: Node) -> tuple[Node, Node]:
            down, across = LANE // self._across, LANE % self._across
            return number * (WARP // self._across) + down, across * size

        with chunks(emit, self._many.value, terms, columns, shape, place) as (number, values):
            term = place(number)[0]
            terms.enter_nearest(emit, term)
            with emit.unrolled(self._rows) as row, emit.when(row < rows.count):
                rows.enter(emit, row)
                factor = select(term < terms.count, self._few.value, 0)
                emit.value(factor)
                with emit.unrolled(size) as k:
                    sums[row * size + k] = apply("fma", factor, values[k], sums[row * size + k])
