"""Measures the memory that a call needs beyond its inputs and results.

Kernels get theirs from malloc, where Python's tracing does not see it, so this reads Linux's record
of the process's peak resident size.
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from tvmops.bench.task import Run, TimedCall
from tvmops.runtime.arrays import FRESH_PAGES_FROM, HUGE_PAGE

# Linux counts resident pages to within some hundred kilobytes, which would swamp a smaller input.
SMALLEST_INPUT = 2**24
_RESET_PEAK = "5"

T = TypeVar("T")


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
    added, results = peak_added(run)
    return added - sum(result.nbytes for result in results)


def peak_added(call: Callable[[], T]) -> tuple[int, T]:
    """Return the most bytes that a call adds, with those of its results, and what it returns."""
    release_free_pages()  # Else they would be used again, uncounted.
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = recorded_bytes("VmHWM")
    returned = call()
    return recorded_bytes("VmHWM") - before, returned


def settle_malloc() -> None:
    """Have malloc keep as much freed memory as it does in a long program.

    It keeps twice the largest block that it has freed, up to a limit. Below that, whether a
    contender's results get fresh pages at each call is luck.
    """
    np.empty(FRESH_PAGES_FROM - HUGE_PAGE // 2, np.uint8)


def release_free_pages() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def recorded_bytes(field: str, file: str = "/proc/self/status") -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(file).read_text())
    if not found:
        raise OSError(f"{file} does not record {field}")
    return int(found[1]) * 1024
