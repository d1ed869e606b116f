"""Keeps the gradient of a traced call from being differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.errors import UnsupportedError


def no_double_backward(
    operator: str, backward: Callable[..., Any], arrays: Sequence[Any], upstream: Any
) -> Any:
    """Return `backward(arrays, upstream)`, as tensors whose own gradient raises.

    PyTorch's `once_differentiable` raises only if the upstream requires a gradient, and otherwise
    lets the second derivative pass for 0.
    """
    if not torch.is_grad_enabled():
        return backward(arrays, upstream)
    # Autograd sees only the tensors that are arguments themselves.
    upstreams = upstream if isinstance(upstream, tuple | list) else (upstream,)
    return NoDoubleBackward.apply(operator, lambda: backward(arrays, upstream), *upstreams, *arrays)


class NoDoubleBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: str, gradients: Callable[[], Any], *_: Any) -> Any:
        context.operator = operator
        return tuple(gradients())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise UnsupportedError(
            f"{context.operator}: a second derivative is asked for, but a call that was traced, or "
            "made under a dispatch mode, has only the first."
        )
