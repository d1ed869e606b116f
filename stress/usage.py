"""What this process holds, as Linux reports it."""

import ctypes
import gc
import re
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    resident_bytes: int
    threads: int
    files: int


def usage() -> Usage:
    """Return what is held once all that can be freed is."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    threads, files = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return Usage(_bytes("/proc/self/status", "VmRSS"), threads, files)


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    return _bytes("/proc/self/status", "VmHWM")


def available_bytes() -> int:
    return _bytes("/proc/meminfo", "MemAvailable")


def _bytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path(file).read_text())[0])
