"""The contenders on a GPU. All take PyTorch's tensors, and all are timed by CUDA events."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tvmops.bench import events
from tvmops.bench.task import UPSTREAM_SEED, Arrays, Run, Task, TimedCall
from tvmops.bench.torch_peer import compile_afresh, to_numpy, to_tensor, with_autograd
from tvmops.check.samples import inputs_by_row, inputs_for
from tvmops.runtime.operator import Operator

DEVICE = "cuda"
# Gigabytes of random numbers would take the host minutes, so a few rows are made and repeated.
# The count is prime, so that evenly spaced samples of the results fall on different ones.
DISTINCT_ROWS = 61
SAMPLED_ROWS = 16


def ours(task: Task) -> TimedCall:
    return _public_call(task, task.ours())


def built_in(task: Task) -> TimedCall:
    return _public_call(task, task.built_in())


def copy(task: Task) -> TimedCall:
    source = inputs(task)[task.leader]
    return _call(lambda: (source.clone(),), source)


def eager(task: Task) -> TimedCall:
    return _peer(task, task.form("torch", torch))


def compiled(task: Task) -> TimedCall:
    return _peer(task, compile_afresh(task.form("torch", torch)))


def quack(task: Task) -> TimedCall:
    return _peer(task, task.form("quack", importlib.import_module("quack")))


def liger(task: Task) -> TimedCall:
    """Liger writes the gradient over its input, which is put back between the timed calls."""
    function = task.form("liger", importlib.import_module("liger_kernel.transformers.functional"))
    tensors = inputs(task)
    first = tensors[task.leader]
    restore = functools.partial(first.detach().copy_, first.clone())
    run = with_autograd(task, function, tensors, functools.partial(upstream, task))
    restore()
    return _call(run, first, restore)


def inputs(task: Task) -> Arrays:
    """Return the task's inputs on the device. Every process gets the same values."""
    torch.cuda.empty_cache()  # The last workload's memory.
    shape = task.workload.shape
    by_row = inputs_by_row(task.operator._signature, shape, task.workload.others)
    if not by_row:
        return {name: to_tensor(array).to(DEVICE) for name, array in task.inputs().items()}
    row_axis = 1 if task.axis in (0, -len(shape)) else 0
    rows = shape[row_axis]
    few = (*shape[:row_axis], min(rows, DISTINCT_ROWS), *shape[row_axis + 1 :])
    arrays = inputs_for(task.operator, replace(task.workload, shape=few))
    repeats = torch.arange(rows, device=DEVICE) % DISTINCT_ROWS
    tensors = {}
    for name, array in arrays.items():
        tensor = to_tensor(array).to(DEVICE)
        axis = row_axis if array.ndim == len(shape) else 0
        tensors[name] = tensor.index_select(axis, repeats) if name in by_row else tensor
    return tensors


def upstream(task: Task, value: Any) -> Any:
    """Return what `Task.upstream` does, but drawn on the device."""
    if not value.ndim:
        return torch.ones_like(value)
    generator = torch.Generator(DEVICE).manual_seed(UPSTREAM_SEED)
    dtype = getattr(torch, task.workload.dtype)
    return torch.randn(value.shape, generator=generator, dtype=dtype, device=DEVICE).to(value.dtype)


def sample(result: Any) -> np.ndarray:
    """Return evenly spaced rows of a result, the first and last among them."""
    if result.ndim:
        rows = np.unique(np.linspace(0, len(result) - 1, SAMPLED_ROWS, dtype=np.int64))
        result = result[rows.tolist()]
    return to_numpy(result.cpu())


def _public_call(task: Task, operator: Operator[...]) -> TimedCall:
    tensors = inputs(task)
    run = task.public_call(operator, tensors, functools.partial(upstream, task))
    return _call(run, tensors[task.leader])


def _peer(task: Task, function: Callable[[Arrays], Any]) -> TimedCall:
    tensors = inputs(task)
    run = with_autograd(task, function, tensors, functools.partial(upstream, task))
    return _call(run, tensors[task.leader])


def _call(run: Run, first: Any, restore: Callable[[], object] = lambda: None) -> TimedCall:
    return TimedCall(run, sample, functools.partial(events.median_seconds, run, restore, first))
