"""Records a call on tensors with autograd, outside any traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from tvmops.errors import UnsupportedError
from tvmops.integrations.torch import graphs
from tvmops.integrations.torch.double_backward import no_double_backward
from tvmops.integrations.torch.outs import refuse_recorded
from tvmops.integrations.torch.shortcuts import PLAIN, keep
from tvmops.integrations.torch.tracers import is_watched
from tvmops.runtime.differentiable import Differentiable
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import spellings


def call(operator: Differentiable[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_watched():
        return graphs.call(operator, args, kwargs)
    out = kwargs.pop("out", None)
    key, values = None, (*args, *kwargs.values())
    transformed = forward_ad._current_level >= 0 or _are_functorch_transforms_active()
    if isinstance(operator, Operator) and not transformed and out is None:
        try:
            facts = [(v.shape, v.dtype, v.requires_grad) if type(v) in PLAIN else v for v in values]
            key = (
                operator._version(),
                torch.is_grad_enabled(),
                *kwargs,
                *map(type, values),
                *facts,
                *(spellings(kwargs.values()) if kwargs else ()),
            )
            shortcut = operator._shortcuts.get(key)
        except (TypeError, RuntimeError):  # An argument is a list, or a nested tensor.
            key = shortcut = None
        if shortcut and (result := shortcut.call(values)) is not None:
            return result
    if graphs.has_wrapper(values):
        return graphs.call(operator, args, kwargs | {"out": out})

    keywords = tuple(kwargs)
    backend, arrays = operator._bind(args, kwargs)
    for name, value in kwargs.items():  # As in PyTorch's functions, a tensor may give an option.
        if isinstance(value, torch.Tensor) and not (value.ndim or value.requires_grad):
            kwargs[name], key = value.item(), None
    arrays = graphs.autocast(arrays, operator._autocast())
    tracked = (i for i, array in enumerate(arrays) if array is not None and array.requires_grad)
    wrt = tuple(tracked) if torch.is_grad_enabled() else ()
    if transformed:
        _refuse_transforms(operator.__name__, arrays, bool(wrt))
    if out is not None:
        refuse_recorded(operator.__name__, arrays, out)
    if wrt:
        result = Tvmops.apply((operator, backend, kwargs, wrt), *arrays)
    else:
        result = operator._evaluate(backend, arrays, kwargs, out)
    if key and key[0] is not None and backend.gpu is None:
        keep(operator, key, (values, keywords), arrays, kwargs, wrt)
    return result


class Tvmops(torch.autograd.Function):
    """It gives its name to a result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, details: tuple[Any, ...], *arrays: Any) -> Any:
        operator, backend, options, wrt = details
        value, residuals, backward = operator._forward(backend, arrays, options, wrt)
        context.details = operator.__name__, backend, wrt, backward, isinstance(value, tuple)
        if isinstance(value, tuple):
            context.set_materialize_grads(False)
            context.mark_non_differentiable(*(v for v in value if not v.is_floating_point()))
        # Autograd then notices a change in place, and checkpointing can drop the inputs.
        context.save_for_backward(*arrays, *residuals)
        return value

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Any, ...]:
        (name, backend, wrt, backward, is_tuple), arrays = context.details, context.saved_tensors
        backend.check_untraced(name)
        found = no_double_backward(name, backward, arrays, upstreams if is_tuple else upstreams[0])
        gradients = [None] * len(context.needs_input_grad)
        for position, gradient in zip(wrt, found, strict=True):
            gradients[1 + position] = gradient
        return tuple(gradients)


def _refuse_transforms(operator: str, arrays: Sequence[Any], recorded: bool) -> None:
    if recorded and _are_functorch_transforms_active():
        raise UnsupportedError(
            f"{operator}: it has no gradient inside torch.vmap or torch.func. Call it outside."
        )
    if any(a is not None and forward_ad.unpack_dual(a).tangent is not None for a in arrays):
        raise UnsupportedError(
            f"{operator}: an input has a forward-mode tangent, but only reverse mode is provided."
        )
