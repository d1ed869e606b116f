"""Chooses the workloads to time, and names them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmops.bench.task import Task
from tvmops.compiler.declaration import Declared, Workload
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.operator import Operator


def choose(
    operator: Operator[...],
    declared: Declared[...],
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[str],
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
) -> list[Workload]:
    """Return a workload for each shape and type, or with no shapes, the operator's own.

    A workload has a target only if it is exactly one of the operator's own.
    """
    own: list[Workload] = declared._parts["workloads"]()
    if shapes:
        bases = [Workload(shape, dtype=t) for shape in shapes for t in dtypes or ["float32"]]
    else:
        bases = [work for work in own if not dtypes or work.dtype in dtypes]
    chosen = []
    for base in bases:
        work = replace(base, extra={**base.extra, **extra}, options={**base.options, **options})
        same = (w for w in own if replace(w, target=work.target) == work)
        work = next(same, replace(work, target=None))
        if work not in chosen and (shapes or _has_kernel(operator, declared, work)):
            chosen.append(work)
    if not chosen:
        lack = "a kernel in the bundle" if bases else f"the type {' or '.join(dtypes)}"
        raise InvalidArgumentError(
            f"{declared.__name__}: none of its workloads has {lack}. Name the work with --shape, "
            "as in --shape 512x50257."
        )
    return chosen


def _has_kernel(operator: Operator[...], declared: Declared[...], work: Workload) -> bool:
    if operator is declared:
        return True
    inputs = Task(declared, replace(work, shape=(1,) * len(work.shape)), threads=1).inputs()
    try:
        (operator.value_and_grad if work.gradient else operator)(**inputs, **work.options)
    except UnavailableError:
        return False
    return True


def check_size(work: Workload, processes: int) -> None:
    """Refuse work that is empty, or whose inputs and gradients alone would exhaust the memory."""
    needed = 2 * processes * math.prod(work.shape) * item_size(work.dtype)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not needed:
        raise InvalidArgumentError(f"--shape: {describe(work)} has no elements to time.")
    if needed > memory:
        raise InvalidArgumentError(
            f"--shape: {describe(work)} needs at least {needed / 2**30:.1f} GiB for {processes} "
            f"contenders, but this machine has {memory / 2**30:.1f} GiB. Give a smaller shape."
        )


def describe(work: Workload) -> str:
    """Name a workload by its shape and by what is not the default."""
    words = ["x".join(map(str, work.shape))]
    words += [work.dtype] if work.dtype != "float32" else []
    words += [f"{name}:{dtype}" if dtype else name for name, dtype in work.extra.items()]
    words += [f"{name}={value}" for name, value in work.options.items()]
    return " ".join(words if work.gradient else [*words, "no gradient"])
