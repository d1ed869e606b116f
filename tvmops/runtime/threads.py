"""How many threads a kernel uses, and where they come from."""

import ctypes
import functools
import os
from numbers import Integral
from pathlib import Path

from tvmops.errors import InvalidArgumentError

MAX_THREADS = 1024  # The same as in compiler/launcher.c.
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags.

_count: int | None = None


def set_num_threads(n: int) -> None:
    """Set the most threads that a CPU kernel may use. Results do not depend on it."""
    global _count
    if not isinstance(n, Integral) or isinstance(n, bool) or not 1 <= n <= MAX_THREADS:
        raise InvalidArgumentError(
            f"set_num_threads: n is {n!r}, but must be an integer from 1 to {MAX_THREADS}."
        )
    _count = int(n)


def get_num_threads() -> int:
    """Return the most threads that a CPU kernel may use.

    The default is TVMOPS_NUM_THREADS, else OMP_NUM_THREADS, else the cores that the process
    may use.
    """
    return _count or _default_count()


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _default_count() -> int:
    if ours := os.environ.get("TVMOPS_NUM_THREADS", "").strip():
        if not (ours.isdecimal() and 1 <= int(ours) <= MAX_THREADS):
            raise InvalidArgumentError(
                f"TVMOPS_NUM_THREADS: the value is {ours!r}, but must be an integer from 1 to "
                f"{MAX_THREADS}."
            )
        return int(ours)
    # OpenMP allows a list, with one count for each level of nesting, and ignores a bad value.
    shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min((shared.isdecimal() and int(shared)) or usable_cores(), MAX_THREADS)


@functools.cache
def openmp() -> int | None:
    """Return the address of GNU OpenMP's `GOMP_parallel`, whose pool PyTorch also uses.

    With None, a kernel starts threads of its own for each call. A forked child always does,
    because the pool that it inherits has no threads and would wait for them forever.
    """
    if not hasattr(os, "sched_getaffinity") or _is_forked():
        return None
    cores = os.sched_getaffinity(0)
    try:
        return ctypes.cast(ctypes.CDLL("libgomp.so.1").GOMP_parallel, ctypes.c_void_p).value
    except OSError:
        return None
    finally:
        if os.sched_getaffinity(0) != cores:  # Under OMP_PROC_BIND, loading pins this thread.
            os.sched_setaffinity(0, cores)


def _is_forked() -> bool:
    if os.getpid() != _IMPORTED_IN:
        return True
    try:  # The fork may have come before this module was imported.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


_IMPORTED_IN = os.getpid()
os.register_at_fork(after_in_child=openmp.cache_clear)
