"""A recurrence, with vectors across the other axes. A running sum of a row has them along it."""

from collections.abc import Mapping, Sequence

from tvm import tirx

from tvmops.ir.graph import (
    TRUE,
    Node,
    axis,
    cast,
    ceil_div,
    const,
    intern,
    maximum,
    minimum,
    select,
    times,
    walk,
)
from tvmops.ir.nest import Nest
from tvmops.runtime.dtypes import BOOL
from tvmops.schedules.choice import Schedule
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cpu.emitter import THREADS, CpuEmitter
from tvmops.schedules.cpu.product.boxes import Box, panel, tiling, words_of
from tvmops.schedules.cpu.product.microkernel import Transposition
from tvmops.schedules.cpu.product.tiles import pack
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.emitter import Variable
from tvmops.schedules.scan import ScanNest

_STATES = 1024  # In a task. They stay in the first-level cache.
_STEPS = 128  # In a tile that is transposed.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    s = ScanNest.of(nest)
    along, elements = s.scan.along, times(own.extent for own in s.scan.axes)
    dense = next(
        (a for a in map(contiguous, (*s.scan.steps, *nest.values)) if a in s.scan.axes),
        s.scan.axes[-1],
    )
    if dense is along and s.scan.term is not None:
        return Schedule(TRUE, [_running_sum(s, machine.lanes)])
    if dense is along and s.others and (inputs := _inputs(s)) is not None:
        return Schedule(TRUE, [_transposed(s, inputs, machine.lanes)])
    others = sorted(s.others, key=lambda own: own is dense)
    lanes, count = machine.lanes if others else 1, times(own.extent for own in others)
    most = minimum(maximum(count // THREADS, lanes), lanes if dense is along else _STATES)
    boxes = tiling(others or [axis(const(1), s.scan.axes)], most, lanes)
    states = [panel("@states", x.dtype, const(1), boxes.capacity + lanes) for x in s.firsts]

    def task(emit: CpuEmitter, number: Node) -> None:
        box = boxes.box(number, {})

        def read(at: Node) -> list[Node]:
            return [emit.read(state.buffer, state.at(0, at), lanes) for state in states]

        def write(at: Node, values: list[Node]) -> None:
            for state, value in zip(states, values, strict=True):
                emit.write(state.buffer, state.at(0, at), value, lanes)

        with box.vectors(emit, lanes) as at:
            write(at, s.firsts)
        with emit.loop(along.extent, "step") as turn:
            s.go_to(emit, turn)
            with box.vectors(emit, lanes) as at:
                write(at, s.step(emit, read(at)))
        with box.vectors(emit, lanes) as at:
            s.store(emit, {"final": read(at)})

    tasks = select(times(own.extent for own in others) > 0, boxes.count, 0)
    return Schedule(TRUE, [Step(tasks, elements, task)])


def _inputs(s: ScanNest) -> list[Node] | None:
    """Return what the steps take from outside the states, if tiles of floats can hold it all."""
    scan, dtype = s.scan, s.firsts[0].dtype
    carried = set(scan.carries)
    for node in walk(scan.steps, carried):
        carried |= set() if carried.isdisjoint(node.args) else {node}
    inner = [node for node in walk(scan.steps, scan.carries) if node in carried]
    operands = [*(arg for node in inner for arg in node.args), *scan.steps]
    found = [node for node in dict.fromkeys(operands) if node.axes and node not in carried]
    exact = all(node.dtype in (dtype, "float32", BOOL) for node in found)
    fits = (
        exact
        and all(state.dtype == dtype for state in scan.carries)
        and "float" in dtype
        and all(node.op != "load" for node in inner)
    )
    return found if fits else None


def _transposed(s: ScanNest, inputs: Sequence[Node], lanes: int) -> Step:
    """Each row lies along the scan. Tiles are transposed, so that a row is in each lane."""
    scan, dtype, boxes = s.scan, s.firsts[0].dtype, tiling(s.others, const(lanes), lanes)
    length, count = scan.along.extent, ceil_div(scan.along.extent, _STEPS)
    kept = [node for node in s.moments if node.data[1] != "final"]
    tiles = {node: panel("@tile", dtype, const(_STEPS), const(lanes)) for node in (*inputs, *kept)}
    strips = {node: panel("@strip", dtype, const(lanes), const(_STEPS)) for node in (None, *kept)}
    states = panel("@states", dtype, const(len(scan.carries)), const(lanes))

    def steps(emit: CpuEmitter, size: Node) -> None:
        slots = [states.at(slot) for slot in range(len(scan.carries))]
        running = [Variable(emit, emit.read(states.buffer, at, lanes), lanes) for at in slots]
        with emit.loop(size, "step") as turn:
            at, old = size - 1 - turn if scan.reverse else turn, [x.get() for x in running]
            emit.bind_all(dict(zip(scan.carries, old, strict=True)))
            for node in inputs:
                read = emit.read(tiles[node].buffer, tiles[node].at(at), lanes)
                emit.bind(node, read > 0 if node.dtype == BOOL else cast(read, node.dtype))
            for node in kept:
                value = (old if node.data[1] == "before" else scan.steps)[node.data[0]]
                emit.fill(tiles[node].buffer, tiles[node].at(at), value, lanes)
            for state, step in zip(running, scan.steps, strict=True):
                state.set(step)
        for at, state in zip(slots, running, strict=True):
            emit.fill(states.buffer, at, state.get(), lanes)

    def task(emit: CpuEmitter, number: Node) -> None:
        rows = boxes.box(number, {})
        with rows.points(emit) as row:
            for slot, first in enumerate(s.firsts):
                emit.write(states.buffer, states.at(slot, row), first, 1)
        with emit.loop(count, "tile") as turn:
            start = (count - 1 - turn if scan.reverse else turn) * _STEPS
            run = Box((scan.along,), (start,), (minimum(length - start, _STEPS),))
            for node in inputs:
                pack(
                    emit, cast(node, dtype), run, rows, tiles[node], strips[None], lanes, scan.along
                )
            steps(emit, run.size)
            for node in kept:
                with emit.loop(ceil_div(run.size, lanes), "square") as square:
                    parts = (
                        tiles[node].part(square * lanes, 0),
                        strips[node].part(0, square * lanes),
                    )
                    emit.call(Transposition(dtype, lanes), *words_of(*parts), const(lanes))
            with rows.points(emit) as row, run.vectors(emit, lanes) as at:
                for node in kept:
                    emit.bind(node, emit.read(strips[node].buffer, strips[node].at(row, at), lanes))
                s.store(emit, {})
        with rows.points(emit) as row:
            last = [emit.read(states.buffer, states.at(n, row)) for n in range(len(s.firsts))]
            s.store(emit, {"final": last})

    count_of_rows = times(own.extent for own in s.others)
    return Step(select(count_of_rows > 0, boxes.count, 0), count_of_rows * length * 2, task)


def _running_sum(s: ScanNest, lanes: int) -> Step:
    scan, sizes = s.scan, [own.extent for own in s.others]
    term, count = scan.term, ceil_div(scan.along.extent, lanes)
    assert term is not None

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_point(s.others, number)
        total = Variable(emit, s.firsts[0])
        zeros = emit.adopt(
            tirx.Broadcast(emit.expr(const(0, term.dtype)), lanes), term.dtype, lanes
        )

        def shifted(vector: Node, by: int) -> Node:
            sources = (i + by if scan.reverse else i - by for i in range(lanes))
            order = tuple(i if 0 <= i < lanes else lanes for i in sources)
            return intern("lanes", term.dtype, (vector, zeros), order)

        with emit.loop(count, "vector") as turn:
            start = (count - 1 - turn if scan.reverse else turn) * lanes
            emit.enter(
                span := Span(
                    scan.along, start, lanes, count=minimum(scan.along.extent - start, lanes)
                )
            )
            sums, old = select(span.fresh(), term, 0), total.get()
            for power in range(lanes.bit_length() - 1):
                sums += shifted(sums, 2**power)
            whole = intern("lanes", term.dtype, (sums,), (0 if scan.reverse else lanes - 1,))
            total.set(old + cast(whole, "float64"))
            base = cast(old, term.dtype)
            s.store(emit, {"before": [base + shifted(sums, 1)], "after": [base + sums]})
        s.store(emit, {"final": [total.get()]})

    return Step(times(sizes), times(sizes) * scan.along.extent, task)
