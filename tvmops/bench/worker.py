"""A contender's process, as the coordinator holds it.

Each has its own because PyTorch reads its huge-page setting once, and because libraries in one
process would share an allocator and fight over the cores with their thread pools.
"""

from tvmops.bench.contenders import Contender
from tvmops.child import Child
from tvmops.errors import UnavailableError


class Worker(Child):
    def __init__(self, contender: Contender, threads: int) -> None:
        self.contender = contender
        counts = dict.fromkeys(("OMP_NUM_THREADS", "TVM_NUM_THREADS"), str(threads))
        super().__init__("tvmops.bench.serve", {**counts, **contender.environment})

    def _ended(self) -> UnavailableError:
        return UnavailableError(
            f"bench: the process that times {self.contender.name} ended with status "
            f"{self._process.wait()}. If memory ran out, try a smaller --shape."
        )
