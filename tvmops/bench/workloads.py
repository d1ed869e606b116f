"""Chooses the workloads to time, and names them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmops.bench.gradients import check_wrt, float_inputs
from tvmops.bench.shapes import read_shape
from tvmops.bench.task import Task, parts_of
from tvmops.check.on_gpu import OnGpu
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.frontend.workload import Workload
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options

# On a GPU only one contender at a time holds more than its input: PyTorch eager needs three
# temporaries of that size, and Liger's input is kept twice.
GPU_SPARE_COPIES = 4


class NothingToTimeError(InvalidArgumentError):
    """The command says too little to time this operator, though it may time others."""


def own_workloads(declared: Operator[...]) -> list[Workload]:
    return parts_of(declared).get("workloads", list)()


def required_options(declared: Operator[...]) -> dict[str, Any]:
    """Return the values that its first workload gives to the options that have no default."""
    required = {option.name for option in declared._signature.options if option.required}
    first = own_workloads(declared)[:1]
    return {name: v for work in first for name, v in work.options.items() if name in required}


def described(
    declared: Operator[...],
    shapes: Sequence[str],
    dtypes: Sequence[str],
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
    device: str,
    wrt: tuple[str, ...] = (),
) -> list[Workload]:
    """Return a workload for each `--shape` and type, or with no shapes, the operator's own.

    A workload has a target only if it is exactly one of the operator's own.
    """
    own = [work for work in own_workloads(declared) if work.device == device]
    if shapes:
        required = required_options(declared)
        sizes = [read_shape(declared._signature, text, options.get("axis", -1)) for text in shapes]
        bases = [
            Workload(shape, dtype=dtype, options=required, others=others, device=device)
            for shape, others in sizes
            for dtype in dtypes or ["float32"]
        ]
    else:
        bases = [work for work in own if not dtypes or work.dtype in dtypes]
    if not bases:
        lack = f"none of its workloads has the type {' or '.join(dtypes)}"
        raise _nothing(declared, lack if own else "it has no workloads of its own")
    chosen = []
    for base in bases:
        work = replace(base, extra={**base.extra, **extra}, options={**base.options, **options})
        _check_options(declared, work)
        work = replace(work.without_targets(), wrt=wrt or work.wrt if work.gradient else ())
        work = next((w for w in own if w.without_targets() == work), work)
        if work not in chosen:
            chosen.append(work)
    # Of its own workloads, perhaps only some have the inputs that `wrt` names.
    fitting = [w for w in chosen if set(w.wrt) <= set(float_inputs(declared._signature, w))]
    for work in fitting or chosen:
        check_wrt(declared, work)
    return fitting


def choose(
    operator: Operator[...],
    declared: Operator[...],
    shapes: Sequence[str],
    dtypes: Sequence[str],
    extra: Mapping[str, str | None],
    options: Mapping[str, Any],
    gpu: Gpu | None = None,
    wrt: tuple[str, ...] = (),
) -> list[Workload]:
    """Return the workloads `described`, less those of its own that a bundle has no kernel for."""
    wanted = described(declared, shapes, dtypes, extra, options, "cuda" if gpu else "cpu", wrt)
    if chosen := [work for work in wanted if shapes or _has_kernel(operator, declared, work, gpu)]:
        return chosen
    raise _nothing(declared, "none of its workloads has a kernel in the bundle")


def _nothing(declared: Operator[...], problem: str) -> NothingToTimeError:
    return NothingToTimeError(
        f"{declared.__name__}: {problem}. Give the shape of {declared._signature.inputs[0].name} "
        "with --shape, as in --shape 512x4096."
    )


def _check_options(declared: Operator[...], work: Workload) -> None:
    for option in declared._signature.options:
        if option.required and option.name not in work.options:
            raise NothingToTimeError(
                f"{declared.__name__}: {option.name} has no default. Give it as "
                f"--set {option.name}=VALUE."
            )
    check_options(declared._signature, work.options)
    for name in (name for name in work.outs if name and name not in declared._names):
        raise InvalidArgumentError(
            f"{declared.__name__}: a workload's out names {name}, but must name inputs: "
            f"{', '.join(declared._names)}."
        )


def _has_kernel(
    operator: Operator[...], declared: Operator[...], work: Workload, gpu: Gpu | None
) -> bool:
    if operator is declared:
        return True
    operator = OnGpu(operator, gpu) if gpu else operator
    others = {name: (1,) * len(shape) for name, shape in work.others.items()}
    task = Task(declared, replace(work, shape=(1,) * len(work.shape), others=others), threads=1)
    try:
        task.public_call(operator, task.inputs(), lambda value: None)()
    except UnavailableError:
        return False
    return True


def check_size(work: Workload, processes: int, gpu_bytes: int | None = None) -> None:
    """Refuse work that is empty, or whose inputs and gradients alone would exhaust the memory."""
    copies = processes + GPU_SPARE_COPIES if gpu_bytes else 2 * processes
    needed = copies * math.prod(work.shape) * item_size(work.dtype)
    memory = gpu_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not needed or any(0 in shape for shape in work.others.values()):
        raise InvalidArgumentError(f"--shape: {describe(work)} has no elements to time.")
    if needed > memory:
        raise InvalidArgumentError(
            f"--shape: {describe(work)} needs at least {needed / 2**30:.1f} GiB for {processes} "
            f"contenders, but this {'GPU' if gpu_bytes else 'machine'} has "
            f"{memory / 2**30:.1f} GiB. Give a smaller shape."
        )


def describe(work: Workload) -> str:
    """Name a workload by its shape and by what is not the default."""
    words = [_sizes(work.shape), *(f"{name}={_sizes(s)}" for name, s in work.others.items())]
    words += [work.dtype] if work.dtype != "float32" else []
    words += [f"{name}:{dtype}" if dtype else name for name, dtype in work.extra.items()]
    words += [f"{name}={value}" for name, value in work.options.items()]
    words += [f"wrt={','.join(work.wrt)}"] if work.wrt else []
    words += [f"out={','.join(name or '-' for name in work.outs)}"] if work.out else []
    words += [f"std={work.spread:g}"] if work.spread else []
    return " ".join(words if work.gradient else [*words, "forward"])


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "()"
