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
    return _prepare(task, compile_afresh)


def compile_afresh(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise UnsupportedError("it needs a C++ compiler")
    # After a few shapes, dynamo would stop compiling the function and run it eagerly.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _prepare(task: Task, transform: Callable[[Any], Any]) -> Call:
    torch.set_num_threads(task.threads)
    tensors = {name: to_tensor(array) for name, array in task.inputs().items()}
    form, options = task.form("torch"), task.options()
    function = transform(lambda given: form(torch, **given, **options))
    return Call(with_autograd(task, function, tensors), to_numpy)


def with_autograd(
    task: Task, function: Callable[[Any], Any], tensors: dict[str, Any]
) -> Callable[[], tuple[Any, ...]]:
    """Return a call of the function on the tensors, with its backward pass if that is wanted."""
    if not task.workload.gradient:
        return lambda: (function(tensors),)
    first = next(iter(tensors.values())).requires_grad_()
    upstream = torch.ones_like(function(tensors))

    def run() -> tuple[Any, ...]:
        value = function(tensors)
        return value, *torch.autograd.grad(value, first, upstream)

    return run


def to_tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
