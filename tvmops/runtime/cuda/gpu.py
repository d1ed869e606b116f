"""What the runtime needs of a GPU. The driver provides it, and so does the emulator."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

PORTABLE = "cuda"  # Machine code for sm_80 and sm_90, and PTX for later chips.
EMULATED = "cuda:emulated"  # Source only.
OLDEST = 80


class GpuError(Exception):
    """Why a GPU cannot do something, as a clause. The caller says which operator needed it."""


@dataclass(frozen=True)
class Code:
    """A variant's kernels: their names, their CUDA C, and what nvcc made of it."""

    names: tuple[str, ...]
    source: bytes
    binary: bytes


class Gpu(Protocol):
    name: str
    ordinal: int
    target: str  # What to compile for it.
    shared_limit: int  # The bytes of shared memory that a block may have.

    def __hash__(self) -> int: ...

    def active(self) -> AbstractContextManager[None]:
        """Return the context inside which `load` and `launch` are called."""

    def load(self, code: Code) -> dict[str, Any]:
        """Return a handle for each kernel."""

    def static_shared(self, kernel: Any) -> int:
        """Return the bytes of shared memory that a kernel has before its launch asks for any."""

    def launch(
        self,
        kernel: Any,
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        words: Sequence[float],
    ) -> None:
        """Queue a kernel on a stream, without waiting for it."""

    def allocate(self, size: int) -> tuple[int, object]:
        """Return new memory's address, and an object that frees it when it is dropped."""

    def copy(self, to: int, source: int, size: int) -> None:
        """Copy between the host and the device, after the default stream's work."""


def capability_of(target: str) -> int | None:
    """Return 90 for "cuda:sm_90", and None for a target that names no chip."""
    match = re.fullmatch(r"cuda:sm_([1-9][0-9]{1,2})", target)
    return int(match[1]) if match else None


def can_run(gpu: Gpu, target: str) -> bool:
    """Machine code runs on later chips of its own major version. The emulator takes any source."""
    chip, built = capability_of(gpu.target), capability_of(target)
    if chip is None:
        return target.startswith(PORTABLE)
    if built is None:
        return target == PORTABLE and chip >= OLDEST
    return built <= chip and built // 10 == chip // 10
