"""Keeps a gradient from being differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.errors import UnsupportedError


def final(operator: str, backward: Callable[..., Any], arrays: Sequence[Any], upstream: Any) -> Any:
    """Return `backward(arrays, upstream)`, as tensors whose own gradient raises.

    PyTorch's `once_differentiable` raises only if the upstream requires a gradient, and otherwise
    lets the second derivative pass for 0.
    """
    if not torch.is_grad_enabled():
        return backward(arrays, upstream)
    return Final.apply(operator, backward, upstream, *arrays)


class Final(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: str, backward: Any, upstream: Any, *arrays: Any) -> Any:
        context.operator = operator
        return tuple(backward(arrays, upstream))

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise UnsupportedError(
            f"{context.operator}: a second derivative is asked for, but only the first is provided."
        )
