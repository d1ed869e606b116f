"""A scatter. Each thread owns some destinations, and adds their terms in order, in float64."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from tvmops.ir.graph import TRUE, axes_of, axis, const, load, maximum, minimum, times
from tvmops.ir.nest import Nest, Store
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cuda.emitter import CudaEmitter
from tvmops.schedules.cuda.schedule import Launch, each_point
from tvmops.schedules.memory import in_bounds
from tvmops.schedules.scatter import Scatter

# Where the axes that it keeps give fewer threads than this, several go through the same terms.
_ENOUGH_THREADS = 1 << 15
_MOST_OWNERS = 256


def schedule(nest: Nest, knobs: Mapping[str, int]) -> Schedule[Launch]:
    s = Scatter.of(nest)
    sums = replace(
        s.buffer, name="@sums", dtype=s.wide, temporary=True, scratch=True, interleaved=False
    )
    points, kept = axes_of(sums.shape), maximum(times(own.extent for own in s.apart), 1)
    owner = axis(minimum(maximum(_ENOUGH_THREADS // kept, 1), _MOST_OWNERS), s.axes)

    def add(emit: CudaEmitter) -> None:
        with ExitStack() as nested:
            own = [axis for axis in s.axes if axis not in s.apart]
            points = [nested.enter_context(emit.loop(axis.extent)) for axis in own]
            # All are bound innermost, so that no read of a sum leaves its loop.
            emit.bind_all({axis: axis for axis in s.apart} | dict(zip(own, points, strict=True)))
            for test in in_bounds(s.buffer, s.indices), (s.key % owner.extent).equals(owner):
                nested.enter_context(emit.when(test))
            emit.store(Store(sums, s.indices, load(sums, s.indices) + s.wide_term))

    return Schedule(
        TRUE,
        [
            each_point(points, lambda emit: emit.store(Store(sums, points, const(0, s.wide)))),
            each_point([owner, *s.apart], add),
            each_point(
                points, lambda emit: emit.store(Store(s.buffer, points, load(sums, points)))
            ),
        ],
    )
