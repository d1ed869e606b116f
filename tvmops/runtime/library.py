"""Loads a compiled module and calls its kernels through their plain C interface."""

import contextlib
import ctypes
import hashlib
import operator
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from tvmops.errors import UnavailableError
from tvmops.runtime import threads
from tvmops.runtime.parameters import PER_CALL
from tvmops.runtime.variant import Variant

_NO_MEMORY = -1  # The same as in codegen/launcher.c.
_loaded: dict[bytes, ctypes.CDLL] = {}

# Runs a kernel for a backend, on the values of its `PER_CALL` parameters by name. It returns 0, or
# the fault for which it refused the data before it wrote any result.
Run = Callable[[Any, Mapping[str, int]], int]


class Kernel(Protocol):
    """One compiled variant of an operator."""

    variant: Variant

    @property
    def identity(self) -> str:
        """What tells its code from any other's."""

    def prepare(self, name: str, scalars: Mapping[str, float]) -> Run:
        """Fix the sizes, options and strides. `name` is the operator's."""


class CpuKernel:
    """A kernel in a loaded library. ctypes releases the GIL while it runs."""

    def __init__(self, library: ctypes.CDLL, symbol: str, variant: Variant) -> None:
        self.variant, self.identity = variant, f"{library._name} {symbol}"
        self._entry = ctypes.cast(library[symbol], ctypes.c_void_p)
        self._run = library["tvmops_run"]
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p]
        self._run.restype = ctypes.c_int64

    def prepare(self, name: str, scalars: Mapping[str, float]) -> Run:
        pack, launch, entry = argument_packer(self.variant, scalars), self._run, self._entry

        def run(backend: Any, words: Mapping[str, int]) -> int:
            count = backend.thread_count()
            status = launch(entry, pack(words), count, threads.openmp() if count > 1 else None)
            if status == _NO_MEMORY:
                raise MemoryError(
                    "tvmops: there is not enough memory for a kernel's working space."
                )
            return status

        return run


def argument_packer(
    variant: Variant, scalars: Mapping[str, float]
) -> Callable[[Mapping[str, int]], bytes]:
    """Return a function from the values of a kernel's `PER_CALL` parameters to all of them."""
    varying = [each.name for each in variant.parameters if each.role in PER_CALL]
    pack, ordered = struct.Struct(f"{len(varying)}Q").pack, operator.itemgetter(*varying)
    values = [scalars[each.name] for each in variant.parameters[len(varying) :]]
    rest = struct.pack("".join("d" if type(v) is float else "q" for v in values), *values)
    return lambda words: pack(*ordered(words)) + rest


def open_library(path: Path, code: bytes | None = None) -> ctypes.CDLL:
    """Load a module, which stays loaded until the process ends. `code` is its verified content.

    It runs from a private copy, since overwriting a mapped file would crash the process.
    """
    with contextlib.suppress(OSError, AttributeError):  # Some systems run no code from memory.
        return from_memory(code or path.read_bytes())
    try:
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        reason = str(error).removeprefix(f"{path.absolute()}: ")
        raise UnavailableError(f"{path}: the system cannot load this module: {reason}.") from None


def from_memory(code: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(code).digest()
    if digest not in _loaded:
        _loaded[digest] = _private_copy(code, digest)
    return _loaded[digest]


def _private_copy(code: bytes, digest: bytes) -> ctypes.CDLL:
    with os.fdopen(os.memfd_create("tvmops"), "wb") as file:
        file.write(code)
        file.flush()
        # The loader knows a library by its path, and a descriptor's number is soon used again.
        # So the path spells the digest, in steps that lead nowhere.
        steps = f"{int.from_bytes(digest):b}".replace("0", "/").replace("1", "./")
        # A backtrace, as in TVM's import, opens the path again and crashes on an empty file.
        # Through a folder's descriptor it is a dead end, whichever files have the numbers then.
        folder = os.open("/proc/self/fd", os.O_PATH)
        try:
            return ctypes.CDLL(f"/proc/self/fd/{folder}/{steps}{file.fileno()}")
        finally:
            os.close(folder)
