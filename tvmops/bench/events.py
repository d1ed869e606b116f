"""Times a call on the GPU, between CUDA events."""

import statistics
from collections.abc import Callable

import torch

FEWEST_CALLS, MOST_CALLS = 3, 200  # In one turn.
# An input of this many times the L2 cache's size has pushed its own start out by its end.
CACHE_MARGIN = 2


def median_seconds(
    run: Callable[[], object], restore: Callable[[], object], first: torch.Tensor, duration: float
) -> float:
    """Take a turn of about `duration`. `restore` precedes each call, and is not timed.

    `first` is the call's first input. If it could stay in the L2 cache, the cache is flushed.
    """
    flush_bytes = CACHE_MARGIN * torch.cuda.get_device_properties(first.device).L2_cache_size
    flush = first.new_empty(flush_bytes if first.nbytes < flush_bytes else 0, dtype=torch.uint8)

    def median_of(calls: int) -> float:
        # The calls are queued with no wait between them, so that the host can run ahead.
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for start, end in pairs:
            restore()
            flush.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1000

    estimate = median_of(FEWEST_CALLS)  # This also fills the allocator's cache.
    seconds = median_of(min(max(int(duration / estimate), FEWEST_CALLS), MOST_CALLS))
    torch.cuda.empty_cache()  # The other contenders share the device's memory.
    return seconds
