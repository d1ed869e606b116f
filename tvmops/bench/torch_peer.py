"""PyTorch, eager or compiled."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tvmops.bench.task import Call, Task
from tvmops.errors import UnsupportedError


def eager(task: Task) -> Call:
    return _prepare(task, lambda function: function)


def compiled(task: Task) -> Call:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise UnsupportedError("it needs a C++ compiler")
    # After a few shapes, dynamo would stop compiling the function and run it eagerly.
    torch.compiler.reset()
    return _prepare(task, lambda function: torch.compile(function, dynamic=False))


def _prepare(task: Task, transform: Callable[[Any], Any]) -> Call:
    torch.set_num_threads(task.threads)
    form, options = task.form("torch"), task.options()
    tensors = {name: _to_tensor(array) for name, array in task.inputs().items()}
    function = transform(lambda given: form(torch, **given, **options))
    if not task.workload.gradient:
        return Call(lambda: (function(tensors),), _to_numpy)
    first = next(iter(tensors.values())).requires_grad_()
    upstream = torch.ones_like(function(tensors))

    def run() -> tuple[Any, ...]:
        value = function(tensors)
        return value, *torch.autograd.grad(value, first, upstream)

    return Call(run, _to_numpy)


def _to_tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
