"""One pass's reductions: each thread's running values, and then its team's."""

from collections.abc import Callable, Sequence

from tvmops.ir.graph import Node, apply, cast, const, identity, maximum
from tvmops.ir.operations import MONOIDS
from tvmops.passes.online import finite
from tvmops.schedules.cuda.emitter import CudaEmitter
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.emitter import Variable
from tvmops.schedules.online import Group

# Emits its argument once for each element of a tile that the thread holds in registers.
Each = Callable[[Callable[[], None]], None]


class Fold:
    """A thread that takes `many` tiles sums them in float64, so that the error does not grow."""

    def __init__(self, emit: CudaEmitter, group: Group, many: bool = False) -> None:
        self._emit, self._group = emit, group
        self._state = {}
        for r in group.reductions:
            wide = many and r.op == "sum" and "float" in r.dtype
            self._state[r] = Variable(emit, const(0, "float64") if wide else identity(r))

    def take(self, each: Each) -> None:
        """Add one tile's elements."""
        group, tile = self._group, self._over(each, self._group.plain)
        if group.peak is not None:
            peak = self._rise(maximum(tile[group.peak], self._state[group.peak].get()))
            with self._emit.scope():
                self._emit.bind(group.peak, finite(peak))
                self._add(self._over(each, group.dependent))
        self._add(tile)

    def take_partial(self, values: dict[Node, Node]) -> None:
        """Add the reductions of another part of the row."""
        group = self._group
        if group.peak is not None:
            peak = self._rise(maximum(values[group.peak], self._state[group.peak].get()))
            values = values | group.corrected(values, finite(values[group.peak]), finite(peak))
        self._add(values)

    def finish(self, team: ThreadGroup, whole_row: bool = True) -> dict[Node, Node]:
        """Return the values over a team of threads. Every thread of the block must come here."""
        group, values = self._group, {r: state.get() for r, state in self._state.items()}
        done = {}
        if group.peak is not None:
            peak = done[group.peak] = self._over_team(group.peak, values[group.peak], team)
            new = peak if whole_row else finite(peak)
            values |= group.corrected(values, finite(values[group.peak]), new)
        return done | {r: self._over_team(r, v, team) for r, v in values.items() if r not in done}

    def _over(self, each: Each, reductions: Sequence[Node]) -> dict[Node, Node]:
        tile = {r: Variable(self._emit, identity(r)) for r in reductions}

        def update() -> None:
            for r, running in tile.items():
                running.set(apply(MONOIDS[r.op].combine, r.args[0], running.get()))

        each(update)
        return {r: running.get() for r, running in tile.items()}

    def _add(self, values: dict[Node, Node]) -> None:
        for r, value in values.items():
            old = self._state[r].get()
            self._state[r].set(apply(MONOIDS[r.op].combine, cast(value, old.dtype), old))

    def _rise(self, peak: Node) -> Node:
        """Correct the running sums for a peak that may be higher, and return that peak."""
        values = {r: state.get() for r, state in self._state.items()}
        assert self._group.peak is not None
        old = values[self._group.peak]
        with self._emit.when(apply("ne", peak, old)):
            for r, value in self._group.corrected(values, finite(old), finite(peak)).items():
                self._state[r].set(value)
        return peak

    def _over_team(self, reduction: Node, value: Node, team: ThreadGroup) -> Node:
        return team.reduce(self._emit, reduction, cast(value, reduction.dtype))
