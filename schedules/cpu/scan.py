"""A recurrence, with vectors across the other axes. A running sum of a row has them along it."""

from collections.abc import Mapping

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
)
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cpu.emitter import THREADS, CpuEmitter
from tvmops.schedules.cpu.product.boxes import panel, tiling
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.emitter import Variable
from tvmops.schedules.scan import ScanNest

_STATES = 1024  # In a task. They stay in the first-level cache.
_GATHERED = 8  # Rows in a task, where each lies along the scan. More would evict each other.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    s = ScanNest.of(nest)
    along, elements = s.scan.along, times(own.extent for own in s.scan.axes)
    dense = next(
        (a for a in map(contiguous, (*s.scan.steps, *nest.values)) if a in s.scan.axes),
        s.scan.axes[-1],
    )
    if dense is along and s.scan.term is not None:
        return Schedule(TRUE, [_running_sum(s, machine.lanes)])
    others = sorted(s.others, key=lambda own: own is dense)
    if dense is along:
        lanes = min(machine.lanes, _GATHERED) if others else 1
        most = const(lanes)
    else:
        lanes, count = machine.lanes, times(own.extent for own in others)
        most = minimum(maximum(count // THREADS, lanes), _STATES)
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
    return Schedule(TRUE, [Step(tasks, elements * (4 if dense is along else 1), task)])


def _running_sum(s: ScanNest, lanes: int) -> Step:
    scan, sizes = s.scan, [own.extent for own in s.others]
    term, count = scan.term, ceil_div(scan.along.extent, lanes)
    assert term is not None

    def task(emit: CpuEmitter, number: Node) -> None:
        emit.bind_all(dict(zip(s.others, unravelled(number, sizes), strict=True)))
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
