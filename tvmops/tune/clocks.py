"""Times a number of calls on a GPU, with nothing but its driver."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmops.runtime.cuda.backends import DeviceArray, PlainBackend
from tvmops.runtime.cuda.driver import RealGpu

# Clearing this much pushes the inputs out of any L2 cache. It also keeps the GPU busy while Python
# queues the launch, so that the events enclose no idle time.
FLUSH_BYTES = 512 << 20


class GpuClock:
    """Times between events as `bench/events.py` does, but through the driver: no PyTorch."""

    def __init__(self, gpu: RealGpu) -> None:
        self._gpu = gpu
        self._flush = DeviceArray(gpu, (FLUSH_BYTES,), np.dtype(np.uint8))
        self._events: list[tuple[int, int]] = []

    def __call__(self, call: Callable[[], object], count: int) -> float:
        """Return the median time of a call."""
        gpu = self._gpu
        with gpu.active():
            self._events += [(gpu.event(), gpu.event()) for _ in range(count - len(self._events))]
            pairs = self._events[:count]
            for start, end in pairs:
                gpu.clear(self._flush.address, FLUSH_BYTES)
                gpu.record(start)
                call()
                gpu.record(end)
            return statistics.median(gpu.seconds_between(*pair) for pair in pairs)


@functools.cache
def gpu_clock(gpu: RealGpu) -> GpuClock:
    return GpuClock(gpu)


@dataclass(frozen=True)
class KeptWorkspace(PlainBackend):
    """A backend for timed launches. The driver's allocator would wait for the GPU in each."""

    kept: dict[int, Any] = field(default_factory=dict, compare=False)

    def workspace(self, size: int) -> Any:
        if size not in self.kept:
            self.kept[size] = super().workspace(size)
        return self.kept[size]
