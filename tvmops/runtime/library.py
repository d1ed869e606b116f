"""Loads a compiled module and calls its kernels through their plain C interface."""

import ctypes
from pathlib import Path

from tvmops.errors import UnavailableError
from tvmops.runtime import threads
from tvmops.runtime.variant import Variant

# What `tvmops_run` in compiler/launcher.c returns.
_DONE, _BAD_DATA, _NO_MEMORY = range(3)


class Kernel:
    """One variant of an operator, ready to run. ctypes releases the GIL while it does."""

    def __init__(self, library: ctypes.CDLL, symbol: str, variant: Variant) -> None:
        self.variant = variant
        self._entry = ctypes.cast(library[symbol], ctypes.c_void_p)
        self._run = library["tvmops_run"]
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p]

    def run(self, arguments: bytes) -> bool:
        """Run on packed arguments. Return False if the data was refused before any result."""
        status = self._run(self._entry, arguments, threads.get_num_threads(), threads.openmp())
        if status == _NO_MEMORY:
            raise MemoryError("tvmops: there is not enough memory for a kernel's working space.")
        return status == _DONE


def open_library(path: Path) -> ctypes.CDLL:
    """Load a module, which stays loaded until the process ends."""
    try:
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        reason = str(error).removeprefix(f"{path.absolute()}: ")
        raise UnavailableError(f"{path}: the system cannot load this module: {reason}.") from None
