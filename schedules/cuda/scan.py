"""A recurrence, with a thread for each point of the other axes."""

from collections.abc import Mapping

from tvmops.ir.graph import TRUE
from tvmops.ir.nest import Nest
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import CudaEmitter
from tvmops.schedules.cuda.schedule import Launch, each_point
from tvmops.schedules.emitter import Variable
from tvmops.schedules.scan import ScanNest


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    s = ScanNest.of(nest)

    def point(emit: CudaEmitter) -> None:
        states = [Variable(emit, first) for first in s.firsts]
        with emit.loop(s.scan.along.extent, "step") as turn:
            s.go_to(emit, turn)
            for state, value in zip(states, s.step(emit, [x.get() for x in states]), strict=True):
                state.set(value)
        s.store(emit, {"final": [state.get() for state in states]})

    return Schedule(TRUE, [each_point(s.others, point)])
