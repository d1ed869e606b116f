"""PyTorch, eager or compiled."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tvmops.bench.task import Arrays, Run, Task, TimedCall, UpstreamFor
from tvmops.errors import UnsupportedError


def eager(task: Task) -> TimedCall:
    return _prepare(task, lambda function: function)


def compiled(task: Task) -> TimedCall:
    return _prepare(task, compile_afresh)


def fused(task: Task) -> TimedCall:
    """Time a second form, which calls one of PyTorch's fused kernels."""
    return _prepare(task, lambda function: function, "fused")


def compile_afresh(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise UnsupportedError("it needs a C++ compiler")
    # After a few shapes, dynamo would stop compiling the function and run it eagerly.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _prepare(task: Task, transform: Callable[[Any], Any], form: str = "torch") -> TimedCall:
    torch.set_num_threads(task.threads)
    tensors = {name: to_tensor(array) for name, array in task.inputs().items()}
    function = transform(task.form(form, torch))
    run = with_autograd(task, function, tensors, lambda v: to_tensor(task.upstream(v)).to(v.dtype))
    return TimedCall(run, to_numpy)


def with_autograd(
    task: Task, function: Callable[[Any], Any], tensors: Arrays, upstream_for: UpstreamFor
) -> Run:
    """Return a call of the function on the tensors, with its backward pass if that is wanted."""
    if outs := task.workload.outs:

        def update() -> tuple[Any, ...]:
            returned = function(tensors)
            return tuple(tensors[name] if name else returned[i] for i, name in enumerate(outs))

        return update
    if not task.wrt:
        return lambda: _results(function(tensors))
    varied = [tensors[name].requires_grad_() for name in task.wrt]
    first = _results(function(tensors))
    places = [place for place, value in enumerate(first) if value.requires_grad]
    upstreams = [upstream_for(first[place]) for place in places]

    def run() -> tuple[Any, ...]:
        values = _results(function(tensors))
        outputs = [values[place] for place in places]
        return *values, *torch.autograd.grad(outputs, varied, upstreams, materialize_grads=True)

    return run


def _results(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def to_tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
