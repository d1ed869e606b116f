"""Measures the memory that a call needs beyond its inputs and results.

Kernels get theirs from malloc, where Python's tracing does not see it, so this reads Linux's record
of the process's peak resident size.
"""

import ctypes
import re
from pathlib import Path

from tvmops.bench.task import Run, TimedCall

# Linux counts resident pages to within some hundred kilobytes, which would swamp a smaller input.
SMALLEST_INPUT = 2**24
_RESET_PEAK = "5"


def extra_share(call: TimedCall) -> float | None:
    """Return it as a share of the input's size, if it can be measured. The call must be warm."""
    if call.input_bytes < SMALLEST_INPUT:
        return None
    try:
        extra = extra_bytes(call.run) + call.reused_bytes
    except (OSError, AttributeError):
        return None
    return max(extra, 0) / call.input_bytes


def extra_bytes(run: Run) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Else freed pages would be used again, uncounted.
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _peak_bytes()
    results = run()
    return _peak_bytes() - before - sum(result.nbytes for result in results)


def _peak_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if not found:
        raise OSError("the peak resident size is not recorded")
    return int(found[1]) * 1024
