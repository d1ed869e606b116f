"""A sum of products, in blocks that fit the caches, with its epilogue on each finished block.

Three methods add a block's terms into scratch memory: `tiles`, `dots` and `axpy`. A long sum with
few results is split into parts, which a second phase adds in order.
"""

from collections.abc import Mapping

from tvmops.ir.graph import (
    FALSE,
    Node,
    cast,
    ceil_div,
    const,
    minimum,
    select,
    times,
)
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.contraction import Contraction, contraction
from tvmops.schedules.cpu.emitter import PHASE, THREAD, THREADS, CpuEmitter, planned
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.blocking import Blocking, blocking
from tvmops.schedules.cpu.product.boxes import Block, Matrix, rounded_up, spacing
from tvmops.schedules.cpu.product.direct import axpy, dots
from tvmops.schedules.cpu.product.microkernel import Microkernel, microkernel_for
from tvmops.schedules.cpu.product.tiles import Tiles
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.scratch import shares
from tvmops.schedules.emitter import Variable
from tvmops.schedules.taps import find_taps


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    return _schedule(contraction(nest), machine, knobs)


def by_runs(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    """The gradient of windows that are far apart, such as frames of a signal."""
    c = contraction(nest, runs=True)
    return None if c.condition is FALSE else _schedule(c, machine, knobs)


def _schedule(c: Contraction, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    microkernel = microkernel_for(c.total.dtype, machine, knobs)
    b = blocking(c, microkernel, knobs)
    body = _Task(c, b, microkernel)
    terms = minimum(times(axis.extent for axis in c.summed), 2**20)
    elements = minimum(b.results, 2**40) * (1 + terms // select(b.methods["tiles"], 16, 2))
    steps = [
        Step(b.pieces * b.parts, elements, body),
        Step(select(b.parts > 1, b.pieces, 0), b.results * b.parts // 4, body, phase=1),
    ]
    return Schedule(c.condition, steps, methods=b.methods)


class _Task:
    def __init__(self, c: Contraction, b: Blocking, microkernel: Microkernel) -> None:
        self._c, self._b, self._lanes = c, b, microkernel.lanes
        self._tiles = Tiles(c, b, microkernel) if c.left else None
        # A sum of one block is finished at once, so each box of columns can take the same memory.
        slots = select(b.summed.count > 1, ceil_div(b.columns.count, b.ranges), 1)
        self._spacing = spacing(b.columns.capacity, c.total.dtype)
        self._slot = rounded_up(b.rows.capacity, SIDE if microkernel.unit else 1) * self._spacing
        owners = select(b.parts > 1, b.pieces * b.parts, THREADS)
        self._sums = shares("@sums", c.total.dtype, owners, slots * self._slot)
        carries = ceil_div(b.summed.count, b.parts) > b.period
        carriers = select(carries, THREADS, 0)
        self._carried = shares("@carried", "float64", carriers, slots * self._slot)

    def __call__(self, emit: CpuEmitter, task: Node) -> None:
        c, b, area = self._c, self._b, self._sums.shape[1]
        counts = [planned(n) for n in (b.parts, b.batch.count, b.rows.count, b.ranges)]
        if c.taps:  # Phases share their cache lines, so they follow one another.
            part, row_box, own_range, point = unravelled(task, [counts[n] for n in (0, 2, 3, 1)])
        else:
            part, point, row_box, own_range = unravelled(task, counts)
        parts, ranges, boxes = counts[0], counts[3], planned(b.columns.count)
        emit.bind_all(dict(zip(c.batch, b.batch.box(point, {}).starts, strict=True)))
        for taps in c.taps:
            find_taps(emit, taps)
        rows, finishing = b.rows.box(row_box, c.limits), planned(PHASE) > 0
        start, count = _share(part, parts, planned(b.summed.count))
        first_box, own_boxes = _share(own_range, ranges, boxes)
        count = select(finishing, 1, count)
        runs = {name: _planned_test(test & PHASE.equals(0)) for name, test in b.methods.items()}

        with emit.loop(count, "block") as turn:
            summed, last = b.summed.box(start + turn, c.limits), turn.equals(count - 1)
            if self._tiles:
                with emit.when(runs["tiles"]):
                    self._tiles.begin(emit, rows, summed)
            with emit.loop(own_boxes, "columns") as box:
                slot = box * planned(select(b.summed.count > 1, self._slot, 0))
                owner = select(parts > 1, task, THREAD)
                sums = Matrix(self._sums, owner * planned(area) + slot, planned(self._spacing))
                period, columns = planned(b.period), b.columns.box(first_box + box, c.limits)
                block = Block(rows, columns, summed, sums, (turn % period).equals(0))
                self._add(emit, block, runs)
                with emit.when((count > period) & (last | (turn % period).equals(period - 1))):
                    self._carry(emit, block, slot, turn < period, last)
                with emit.when(finishing):
                    self._add_parts(emit, block, parts, planned(b.pieces * area))
                with emit.when(last & (finishing | parts.equals(1))):
                    self._epilogue(emit, block)

    def _add(self, emit: CpuEmitter, block: Block, runs: Mapping[str, Node]) -> None:
        for name in (name for name, test in runs.items() if test is not FALSE):
            with emit.when(runs[name]):
                if self._tiles and name == "tiles":
                    self._tiles.add(emit, block)
                else:
                    (dots if name == "dots" else axpy)(emit, block, self._c.term, self._lanes)

    def _carry(self, emit: CpuEmitter, block: Block, slot: Node, first: Node, last: Node) -> None:
        """Move the sums into their float64 total, and at the end move that back."""
        sums, lanes = block.sums, self._lanes
        start = THREAD * planned(self._carried.shape[1]) + slot
        with block.vectors(emit, lanes) as at:
            total = cast(emit.read(sums.buffer, sums.start + at, lanes), "float64")
            total += select(first, 0, emit.read(self._carried, start + at, lanes))
            emit.write(self._carried, start + at, total, lanes)
            with emit.when(last):
                emit.write(sums.buffer, sums.start + at, total, lanes)

    def _add_parts(self, emit: CpuEmitter, block: Block, parts: Node, apart: Node) -> None:
        sums, lanes = block.sums, self._lanes
        with block.vectors(emit, lanes) as at:
            total = Variable(emit, const(0, sums.buffer.dtype), lanes)
            with emit.loop(parts, "part") as part:
                total.set(
                    total.get() + emit.read(sums.buffer, sums.start + part * apart + at, lanes)
                )
            emit.write(sums.buffer, sums.start + at, total.get(), lanes)

    def _epilogue(self, emit: CpuEmitter, block: Block) -> None:
        sums, lanes = block.sums, self._lanes
        with block.rows.points(emit) as row, block.columns.vectors(emit, lanes) as column:
            emit.bind(self._c.total, emit.read(sums.buffer, sums.at(row, column), lanes))
            emit.store(*self._c.stores)


def _share(number: Node, shares: Node, count: Node) -> tuple[Node, Node]:
    """Return where one of several even shares starts, and its length."""
    start = number * count // shares
    return start, (number + 1) * count // shares - start


def _planned_test(test: Node) -> Node:
    return test if test is FALSE else planned(select(test, 1, 0)) > 0
