"""Records a call on tensors with autograd, outside any traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tvmops.errors import UnsupportedError
from tvmops.runtime.differentiable import Differentiable
from tvmops.runtime.pytorch import graphs
from tvmops.runtime.pytorch.final import final


def call(operator: Differentiable[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if graphs.is_traced(args, kwargs):
        return graphs.call(operator, args, kwargs)
    place, arrays = operator._bind(args, kwargs)
    if forward_ad._current_level >= 0:
        _refuse_tangents(operator.__name__, arrays)
    if narrowed := operator._autocast():
        arrays = graphs.autocast(arrays, narrowed)
    if torch.is_grad_enabled():
        wrt = tuple(
            [i for i, array in enumerate(arrays) if array is not None and array.requires_grad]
        )
        if wrt:
            return Tvmops.apply((operator, place, kwargs, wrt), *arrays)
    return operator._evaluate(place, arrays, kwargs)


class Tvmops(torch.autograd.Function):
    """It gives its name to a result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, details: tuple[Any, ...], *arrays: Any) -> Any:
        operator, place, options, wrt = details
        value, backward = operator._forward(place, arrays, options, wrt)
        context.details = operator.__name__, wrt, backward
        # Autograd then notices a change in place, and checkpointing can drop the inputs.
        context.save_for_backward(*arrays)
        return value

    @staticmethod
    def backward(context: Any, upstream: Any) -> tuple[Any, ...]:
        (name, wrt, backward), arrays = context.details, context.saved_tensors
        found = final(name, backward, arrays, upstream)
        gradients = [None] * (1 + len(arrays))
        for position, gradient in zip(wrt, found, strict=True):
            gradients[1 + position] = gradient
        return tuple(gradients)


def _refuse_tangents(operator: str, arrays: Sequence[Any]) -> None:
    if any(a is not None and forward_ad.unpack_dual(a).tangent is not None for a in arrays):
        raise UnsupportedError(
            f"{operator}: an input has a forward-mode tangent, but only reverse mode is provided."
        )
