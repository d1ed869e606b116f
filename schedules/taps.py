"""Finds, as a kernel runs, which taps of a transposed window count in one phase of its stride."""

from tvmops.ir.graph import const, maximum, select
from tvmops.schedules.contraction import Taps
from tvmops.schedules.emitter import Emitter, Variable


def find_taps(emit: Emitter, taps: Taps) -> None:
    first, last, count = (Variable(emit, const(0)) for _ in range(3))
    with emit.loop(taps.axis.extent, "tap") as tap:
        emit.bind(taps.axis, tap)
        with emit.when(taps.test):
            first.set(select(count.get().equals(0), tap, first.get()))
            last.set(tap)
            count.set(count.get() + 1)
    emit.bind(taps.first, first.get())
    emit.bind(taps.count, count.get())
    emit.bind(taps.period, (last.get() - taps.first) // maximum(taps.count - 1, 1))
