"""Chooses the workloads to time, and names them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmops.bench.task import Task
from tvmops.check.on_gpu import OnGpu
from tvmops.compiler.declaration import Declared, Workload
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.operator import Operator

# On a GPU only one contender at a time holds more than its input: PyTorch eager needs three
# temporaries of that size, and Liger's input is kept twice.
GPU_SPARE_COPIES = 4


def choose(
    operator: Operator[...],
    declared: Declared[...],
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[str],
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
    gpu: Gpu | None = None,
) -> list[Workload]:
    """Return a workload for each shape and type, or with no shapes, the operator's own.

    A workload has a target only if it is exactly one of the operator's own.
    """
    device = "cuda" if gpu else "cpu"
    own: list[Workload] = [w for w in declared._parts["workloads"]() if w.device == device]
    if shapes:
        types = dtypes or ["float32"]
        bases = [Workload(shape, dtype=t, device=device) for shape in shapes for t in types]
    else:
        bases = [work for work in own if not dtypes or work.dtype in dtypes]
    chosen = []
    for base in bases:
        work = replace(base, extra={**base.extra, **extra}, options={**base.options, **options})
        work = _without_targets(work)
        work = next((w for w in own if _without_targets(w) == work), work)
        if work not in chosen and (shapes or _has_kernel(operator, declared, work, gpu)):
            chosen.append(work)
    if not chosen:
        lack = "a kernel in the bundle" if bases else f"the type {' or '.join(dtypes)}"
        raise InvalidArgumentError(
            f"{declared.__name__}: none of its workloads has {lack}. Name the work with --shape, "
            "as in --shape 512x50257."
        )
    return chosen


def _without_targets(work: Workload) -> Workload:
    return replace(work, target=None, peer_targets={}, copy_targets=None)


def _has_kernel(
    operator: Operator[...], declared: Declared[...], work: Workload, gpu: Gpu | None
) -> bool:
    if operator is declared:
        return True
    operator = OnGpu(operator, gpu) if gpu else operator
    inputs = Task(declared, replace(work, shape=(1,) * len(work.shape)), threads=1).inputs()
    try:
        (operator.value_and_grad if work.gradient else operator)(**inputs, **work.options)
    except UnavailableError:
        return False
    return True


def check_size(work: Workload, processes: int, gpu_bytes: int | None = None) -> None:
    """Refuse work that is empty, or whose inputs and gradients alone would exhaust the memory."""
    copies = processes + GPU_SPARE_COPIES if gpu_bytes else 2 * processes
    needed = copies * math.prod(work.shape) * item_size(work.dtype)
    memory = gpu_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not needed:
        raise InvalidArgumentError(f"--shape: {describe(work)} has no elements to time.")
    if needed > memory:
        raise InvalidArgumentError(
            f"--shape: {describe(work)} needs at least {needed / 2**30:.1f} GiB for {processes} "
            f"contenders, but this {'GPU' if gpu_bytes else 'machine'} has "
            f"{memory / 2**30:.1f} GiB. Give a smaller shape."
        )


def describe(work: Workload) -> str:
    """Name a workload by its shape and by what is not the default."""
    words = ["x".join(map(str, work.shape))]
    words += [work.dtype] if work.dtype != "float32" else []
    words += [f"{name}:{dtype}" if dtype else name for name, dtype in work.extra.items()]
    words += [f"{name}={value}" for name, value in work.options.items()]
    return " ".join(words if work.gradient else [*words, "no gradient"])
