"""Queues a variant's kernels, through the native launcher that its module holds."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.cuda.launches import SHARED_LIMIT, WORKSPACE, Description
from tvmops.runtime.formulas import evaluate
from tvmops.runtime.library import argument_packer
from tvmops.runtime.variant import Variant

_QUEUE = struct.Struct("5Q")  # A Queue of codegen/queue.h.
_Launch = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_int64)))


@dataclass(frozen=True)
class LoadedVariant:
    """A variant on a GPU. A launch of any of its `kernels` may ask for `room` in shared memory."""

    gpu: Gpu
    variant: Variant
    description: Description
    kernels: dict[str, Any]
    room: int


@dataclass(frozen=True)
class Launches:
    """Those at one set of sizes. `queue` takes the other arguments, a stream and the workspace.

    For a caller in C, `native` has the launcher's address, and the first three fields of its Queue.
    """

    workspace_bytes: int
    shared_bytes: int
    queue: Callable[[Mapping[str, int], int, int], None]
    native: tuple[Any, ...] = ()


def native(entry: Any, loaded: LoadedVariant, scalars: Mapping[str, float]) -> Launches:
    entry.argtypes, room = [c_char_p, c_char_p, c_void_p], loaded.room
    pack, needs = argument_packer(loaded.variant, scalars), (c_int64 * 2)()
    blank = {parameter.name: 0 for parameter in loaded.variant.parameters}
    entry(pack(blank), _QUEUE.pack(0, 0, room, 0, 0), needs)
    failures: list[BaseException] = []
    launch, kernels = _launch_function(loaded, failures)

    def queue(words: Mapping[str, int], stream: int, workspace: int) -> None:
        tables = launch.value, ctypes.addressof(kernels)
        if status := entry(pack(words), _QUEUE.pack(*tables, room, stream, workspace), None):
            raise failures.pop() if failures else driver.failure(status)

    addresses = ctypes.cast(entry, c_void_p).value, launch.value, ctypes.addressof(kernels)
    return Launches(needs[0], needs[1], queue, (*addresses, room))


def _launch_function(loaded: LoadedVariant, failures: list[BaseException]) -> tuple[c_void_p, Any]:
    """Return what the launcher calls, and its kernels. An emulator's are numbered from 1."""
    names, handles = loaded.description.kernels, c_void_p * len(loaded.kernels)
    if isinstance(loaded.gpu, driver.RealGpu):
        return driver.launch_function(), handles(*map(loaded.kernels.get, names))
    counts = {step.name: len(step.parameters) for step in loaded.description.steps}

    def launch(number: int, blocks: int, _y: int, _z: int, threads: int, *rest: Any) -> int:
        name, (shared_bytes, stream, words) = names[number - 1], rest[2:]
        try:
            given = [words[place][0] for place in range(counts[name])]
            loaded.gpu.launch(
                loaded.kernels[name], blocks, threads, shared_bytes, stream or 0, given
            )
        except BaseException as error:  # It cannot pass through C.
            failures.append(error)
        return len(failures)

    return ctypes.cast(_Launch(launch), c_void_p), handles(*range(1, len(names) + 1))


def interpreted(loaded: LoadedVariant, scalars: Mapping[str, float]) -> Launches:
    """For a module with no launcher that loads here: of format 1, or from another processor."""
    planned = loaded.description.for_sizes({**scalars, SHARED_LIMIT: loaded.room})

    def queue(words: Mapping[str, int], stream: int, workspace: int) -> None:
        addresses = {**words, WORKSPACE: workspace}
        for step in planned.steps:
            if not step.wanted_by or any(words[name] for name in step.wanted_by):
                given = [evaluate(parameter, addresses) for parameter in step.parameters]
                size = (step.tasks, step.threads, step.shared_bytes)
                loaded.gpu.launch(loaded.kernels[step.name], *size, stream, given)

    shared_bytes = max((step.shared_bytes for step in planned.steps), default=0)
    return Launches(planned.workspace_bytes, shared_bytes, queue)
