"""What a CUDA rule returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvmops.ir.graph import Node, ceil_div, const, times
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter

MOST_THREADS = 512  # In a block. Each may then have 128 registers, so that nothing spills.
ENOUGH_BLOCKS = 264  # Two for each multiprocessor of an H100.


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel. A block of `threads`, a power of two, does each of `tasks` tasks.

    A task covers at least 32 rows or a long stretch of one, so no grid is too large. A kernel
    that promises fewer `most_threads` may give each more registers, up to 255.
    """

    tasks: Node
    threads: Node
    body: Callable[[CudaEmitter, Node], None]
    shared_bytes: Node = field(default_factory=lambda: const(0))
    most_threads: int = MOST_THREADS


def each_point(axes: Sequence[Node], body: Callable[[CudaEmitter], None]) -> Launch:
    """Return a launch with a thread for each point of some axes."""
    sizes, threads = [axis.extent for axis in axes], const(128)

    def task(emit: CudaEmitter, number: Node) -> None:
        with emit.when((point := number * threads + THREAD) < times(sizes)):
            emit.bind_point(axes, point)
            body(emit)

    return Launch(ceil_div(times(sizes), threads), threads, task)
