"""What a CUDA rule returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tvmops.ir.graph import Node, const
from tvmops.schedules.cuda.emitter import CudaEmitter

WARP = 32
MOST_THREADS = 512  # In a block. Each may then have 128 registers, so that nothing spills.


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel. A block of `threads`, a power of two, does each of `tasks` tasks.

    A task covers at least 32 rows or a long stretch of one, so no grid is too large.
    """

    tasks: Node
    threads: Node
    body: Callable[[CudaEmitter, Node], None]
    shared_bytes: Node = field(default_factory=lambda: const(0))
