"""The contenders on a GPU. All take PyTorch's tensors, and all are timed by CUDA events."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tvmops.bench import events
from tvmops.bench.task import Call, Task
from tvmops.bench.torch_peer import compile_afresh, to_numpy, to_tensor, with_autograd

DEVICE = "cuda"
# Gigabytes of random numbers would take the host minutes, so a few rows are made and repeated.
# The count is prime, so that evenly spaced samples of the results fall on different ones.
DISTINCT_ROWS = 61
SAMPLED_ROWS = 16

Tensors = dict[str, Any]


def ours(task: Task) -> Call:
    tensors = inputs(task)
    return _call(task.ours(tensors), tensors)


def copy(task: Task) -> Call:
    tensors = inputs(task)
    source = _first(tensors)
    return _call(lambda: (source.clone(),), tensors)


def eager(task: Task) -> Call:
    return _peer(task, _function(task, "torch", "torch"))


def compiled(task: Task) -> Call:
    return _peer(task, compile_afresh(_function(task, "torch", "torch")))


def quack(task: Task) -> Call:
    return _peer(task, _function(task, "quack", "quack"))


def liger(task: Task) -> Call:
    """Liger writes the gradient over its input, which is put back between the timed calls."""
    function = _function(task, "liger", "liger_kernel.transformers.functional")
    tensors = inputs(task)
    restore = functools.partial(_first(tensors).detach().copy_, _first(tensors).clone())
    run = with_autograd(task, function, tensors)
    restore()
    return _call(run, tensors, restore)


def inputs(task: Task) -> Tensors:
    """Return the task's inputs on the device. Every process gets the same values."""
    torch.cuda.empty_cache()  # The last workload's memory.
    shape = task.workload.shape
    if len(shape) == 1:
        return {name: to_tensor(array).to(DEVICE) for name, array in task.inputs().items()}
    row_axis = 1 if task.options().get("axis", -1) in (0, -len(shape)) else 0
    rows = shape[row_axis]
    few = (*shape[:row_axis], min(rows, DISTINCT_ROWS), *shape[row_axis + 1 :])
    arrays = replace(task, workload=replace(task.workload, shape=few)).inputs()
    repeats = torch.arange(rows, device=DEVICE) % DISTINCT_ROWS
    by_row = {spec.name for spec in task.operator._signature.inputs if spec.axes[0].startswith("*")}
    tensors = {}
    for name, array in arrays.items():
        tensor = to_tensor(array).to(DEVICE)
        axis = row_axis if array.ndim == len(shape) else 0
        tensors[name] = tensor.index_select(axis, repeats) if name in by_row else tensor
    return tensors


def sample(result: Any) -> np.ndarray:
    """Return evenly spaced rows of a result, the first and last among them."""
    if result.ndim:
        rows = np.unique(np.linspace(0, len(result) - 1, SAMPLED_ROWS, dtype=np.int64))
        result = result[rows.tolist()]
    return to_numpy(result.cpu())


def _function(task: Task, library: str, module_name: str) -> Callable[[Tensors], Any]:
    form, options, module = task.form(library), task.options(), importlib.import_module(module_name)
    return lambda given: form(module, **given, **options)


def _peer(task: Task, function: Callable[[Tensors], Any]) -> Call:
    tensors = inputs(task)
    return _call(with_autograd(task, function, tensors), tensors)


def _call(
    run: Callable[[], tuple[Any, ...]],
    tensors: Tensors,
    restore: Callable[[], object] = lambda: None,
) -> Call:
    timer = functools.partial(events.median_seconds, run, restore, _first(tensors))
    return Call(run, sample, timer)


def _first(tensors: Tensors) -> Any:
    return next(iter(tensors.values()))
