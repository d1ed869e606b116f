"""A stand-in for a GPU, which runs a module's own CUDA C on the CPU, with the same launches.

It is used only when asked for by name. It shows nothing about speed or streams.
"""

import contextlib
import ctypes
import functools
import hashlib
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.artifacts import cache
from tvmops.child import run_tool
from tvmops.errors import UnavailableError
from tvmops.runtime.arrays import address
from tvmops.runtime.cuda.driver import parameter_pointers
from tvmops.runtime.cuda.gpu import EMULATED, Code, GpuError
from tvmops.runtime.cuda.launches import H100_SHARED_LIMIT
from tvmops.runtime.library import open_library

ORDERS = ("last first", "first first", "mixed")  # Of a block's threads.
HEADER = "".join(
    Path(__file__).with_name(f"{name}.h").read_text()
    for name in ("threads", "memory", "arithmetic")
)
_FAULTS = (
    None,
    "some threads wait at a barrier or shuffle that others never reach",
    "a wide access is misaligned",
    "an access is outside the block's shared memory",
    "two threads race for shared memory, with no barrier between them",
    "shared memory is used before the wait for its copy",
)
_ALIGNMENT = 256
_one_at_a_time = threading.RLock()  # A loaded library has one set of fibers.


class Emulator:
    """The first block of each launch runs its threads in `order`, and the others take turns."""

    name = "the CUDA emulator"
    ordinal = 0
    target = EMULATED

    def __init__(self, shared_limit: int = H100_SHARED_LIMIT, order: str = ORDERS[0]) -> None:
        self.shared_limit, self._order = shared_limit, ORDERS.index(order)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _one_at_a_time:
            yield

    def load(self, code: Code) -> dict[str, Any]:
        library = compiled(code.source, code.names)
        return {name: (library, library[f"{name}_entry"]) for name in code.names}

    def static_shared(self, kernel: Any) -> int:
        return 0  # Here it is the library's own data.

    def launch(
        self,
        kernel: Any,
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        words: Sequence[float],
    ) -> None:
        if not (0 < blocks < 2**31 and threads in (32, 64, 128, 256, 512)):
            raise GpuError(f"a grid of {blocks} blocks of {threads} threads is not allowed")
        if shared_bytes > self.shared_limit:
            raise GpuError(f"{shared_bytes} bytes of shared memory are too many")
        library, entry = kernel
        if fault := library.emulator_launch(
            entry, blocks, threads, shared_bytes, parameter_pointers(words), self._order
        ):
            raise GpuError(_FAULTS[fault])

    def allocate(self, size: int) -> tuple[int, object]:
        # These bytes are NaN, so that an unwritten result shows.
        memory = np.full(size + _ALIGNMENT, 0xFF, np.uint8)
        return address(memory) + -address(memory) % _ALIGNMENT, memory

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)


@functools.cache
def compiled(source: bytes, names: tuple[str, ...]) -> ctypes.CDLL:
    """Return the kernels as a library for this processor, from the cache if they are there."""
    text = HEADER.encode() + source + "".join(f"\nTVMOPS_ENTRY({n})" for n in names).encode()

    def build(path: Path) -> None:
        compiler = shutil.which("g++") or shutil.which("clang++")
        if compiler is None:
            raise UnavailableError("--emulate: this needs a C++ compiler. Install g++ 12 or later.")
        flags = [
            "-std=c++17",
            "-O1",
            "-w",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-fcf-protection=none",
            "-shared",
            "-fPIC",
        ]
        command = [compiler, *flags, "-xc++", "-", "-o", str(path)]
        done = run_tool(command, text.decode())
        if done.returncode:
            lines = done.stderr.splitlines()
            reason = next((line for line in lines if "error" in line), "no message")
            raise UnavailableError(
                f"--emulate: {compiler} failed ({reason}). It needs g++ 12 or later."
            )

    return cache.module(
        "emulated", hashlib.sha256(text).hexdigest()[:32] + ".so", build, open_library
    )
