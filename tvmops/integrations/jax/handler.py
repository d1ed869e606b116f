"""Builds and registers `handler.c`, and gives it the plans of the calls that JAX lowers."""

import ctypes
import functools
import hashlib
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tvmops.artifacts import cache
from tvmops.codegen import toolchain
from tvmops.errors import UnavailableError
from tvmops.runtime import threads
from tvmops.runtime.arrays import NOTHING
from tvmops.runtime.cuda.kernel import CudaKernel
from tvmops.runtime.library import CpuKernel, argument_packer, open_library
from tvmops.runtime.plan import Plan

TARGET, _SOURCE = "tvmops", Path(__file__).with_name("handler.c")
_kept: dict[int, Any] = {}  # A compiled function may use its plan at any time.


class _Plan(ctypes.Structure):
    _fields_ = (
        *(("key", c_int64), ("count", c_int64), ("arguments", c_char_p), ("buffers", c_char_p)),
        *(("fault", c_char_p), ("run", c_void_p), ("kernel", c_void_p)),
        *(("gpu_count", c_int64), ("gpus", c_char_p), ("next", c_void_p)),
    )


@functools.cache
def library() -> ctypes.CDLL:
    def build(path: Path) -> None:
        toolchain.link(TARGET, [_SOURCE], path, f"-I{jax.ffi.include_dir()}")

    headers = (
        Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h"),
        toolchain.CPU_LAUNCHER.with_name("queue.h"),
    )
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, (_SOURCE, *headers)))).hexdigest()
    own = cache.module("jax", f"{digest[:32]}.so", build, open_library)
    for platform in "cpu", "CUDA":
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(own.handler), platform=platform)
    return own


def add(
    name: str, plans: Mapping[int, Plan], words: Mapping[str, int], sizes: Mapping[str, int]
) -> tuple[int, int | None]:
    """Return the key of a call, and on CUDA the bytes of its workspace.

    `plans` go by their GPUs' numbers. `sizes` are the bytes of XLA's buffers, by slot.
    """
    plan = next(iter(plans.values()))
    names, pack = (
        [p.name for p in plan.variant.parameters],
        argument_packer(plan.variant, plan.scalars),
    )
    buffers = np.array([(names.index(n), size) for n, size in sizes.items()], np.int64).tobytes()
    own, held, workspace = _Plan(count=len(names), arguments=pack(words), buffers=buffers), [], None
    if isinstance(kernel := plan.kernel, CpuKernel):
        count = c_int.in_dll(library(), "threads").value = threads.get_num_threads()
        c_void_p.in_dll(library(), "parallel").value = threads.openmp() if count > 1 else None
        own.arguments = pack({**words, **dict.fromkeys(sizes, NOTHING)})
        own.run, own.kernel = ctypes.cast(kernel._run, c_void_p), kernel._entry
        fault = "a label, index or probability is out of range. To find it, pass NumPy arrays"
    else:
        table = np.zeros((max(plans) + 1, 6), np.uint64)  # A Launcher and a Queue for each.
        for number, each in plans.items():
            assert isinstance(each.kernel, CudaKernel)
            held.append(launches := each.kernel.launches(name, each.scalars))
            if not launches.native:
                raise UnavailableError(f"{name}: JAX needs a bundle that was built for this host.")
            table[number, :4] = launches.native
        own.gpu_count, own.gpus = len(table), table.tobytes()
        workspace = max(launches.workspace_bytes for launches in held)
        fault = "the CUDA driver refused a launch"
    own.fault = f"{name}: {fault}.".encode()
    # It is the same in the next process, whose HLO may then be in JAX's cache.
    kernels = repr([(number, each.kernel.identity) for number, each in plans.items()])
    digest = hashlib.sha256(kernels.encode() + pack(words) + buffers).digest()
    key = own.key = int.from_bytes(digest[:8], signed=True)
    if _kept.setdefault(key, (own, held))[0] is own:
        library().add_plan(ctypes.byref(own))
    return key, workspace
