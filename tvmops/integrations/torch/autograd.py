"""Records a call on tensors with autograd, outside any traced graph."""

from typing import Any

import torch
from torch.autograd import forward_ad

from tvmops.errors import UnsupportedError
from tvmops.integrations.torch import graphs
from tvmops.integrations.torch.backends import is_dtensor
from tvmops.integrations.torch.derivatives import Call, is_last_pass, is_transformed
from tvmops.integrations.torch.numbers import as_tensor, numbers_in
from tvmops.integrations.torch.outs import refuse_recorded
from tvmops.integrations.torch.shortcuts import PLAIN, keep
from tvmops.integrations.torch.tracers import is_recorded, is_watched
from tvmops.runtime.differentiable import Differentiable, Options
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import spellings


def call(operator: Differentiable[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_transformed():
        return _transformed(operator, args, kwargs)
    if is_watched():
        return _indirect(operator, args, kwargs)
    out = kwargs.pop("out", None)
    key, values = None, (*args, *kwargs.values())
    if isinstance(operator, Operator) and out is None:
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
        return _indirect(operator, args, kwargs | {"out": out})

    keywords = tuple(kwargs)
    backend, arrays = operator._bind(args, kwargs)
    if numbers := numbers_in(kwargs):
        kwargs, key = kwargs | numbers, None
    arrays = graphs.autocast(arrays, operator._autocast())
    tracked = (i for i, array in enumerate(arrays) if array is not None and array.requires_grad)
    wrt = tuple(tracked) if torch.is_grad_enabled() else ()
    if out is not None:
        refuse_recorded(operator.__name__, arrays, out)
    if wrt:
        fingerprint = key[0] if key and key[0] is not None else operator._fingerprint()
        result = Tvmops.apply((operator, backend, kwargs, wrt, fingerprint), *arrays)
    else:
        result = operator._evaluate(backend, arrays, kwargs, out)
    if key and key[0] is not None and backend.gpu is None:
        keep(operator, key, (values, keywords), arrays, kwargs, wrt)
    return result


class Tvmops(torch.autograd.Function):
    """It gives its name to a result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, details: tuple[Any, ...], *arrays: Any) -> Any:
        operator, backend, options, wrt, _ = details
        value, residuals, backward = operator._forward(backend, arrays, options, wrt)
        context.details = *details, backward, isinstance(value, tuple)
        if isinstance(value, tuple):
            context.set_materialize_grads(False)
            context.mark_non_differentiable(*(v for v in value if not v.is_floating_point()))
        # Autograd then notices a change in place, and checkpointing can drop the inputs.
        context.save_for_backward(*arrays, *residuals)
        return value

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Any, ...]:
        operator, backend, options, wrt, fingerprint, backward, is_tuple = context.details
        backend.check_untraced(operator.__name__)
        if not is_last_pass(upstreams):
            arrays = context.saved_tensors[: len(operator._names)]
            own = Call(operator, options, fingerprint, wrt, is_tuple, backward)
            return None, *own.gradients(arrays, upstreams, wrt)
        found = backward(context.saved_tensors, upstreams if is_tuple else upstreams[0])
        gradients = [None] * len(context.needs_input_grad)
        for position, gradient in zip(wrt, found, strict=True):
            gradients[1 + position] = gradient
        return tuple(gradients)


def _indirect(operator: Differentiable[...], args: tuple[Any, ...], kwargs: Options) -> Any:
    """Make a call that is watched, or whose tensors only stand for their memory."""
    if not any(map(is_dtensor, (*args, *kwargs.values()))):
        return graphs.call(operator, args, kwargs)
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_indirect)(operator, args, kwargs)
    from tvmops.integrations.torch.sharded import calls

    return calls.call(operator, args, kwargs)


def _transformed(operator: Differentiable[...], args: tuple[Any, ...], kwargs: Options) -> Any:
    """Make a call inside forward mode or `torch.func`. A graph's ops have no rules for those."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_transformed)(operator, args, kwargs)
    name = operator.__name__
    if is_recorded():
        raise UnsupportedError(
            f"{name}: a tracer, such as torch.func.linearize's, cannot record a call inside "
            "forward mode or torch.func. Use torch.func.jvp itself."
        )
    if kwargs.pop("out", None) is not None:
        raise UnsupportedError(f"{name}: inside forward mode or torch.func, a call takes no out.")
    values = operator._inputs(args, kwargs)
    if any(
        forward_ad.unpack_dual(v).tangent is not None for v in kwargs.values() if torch.is_tensor(v)
    ):
        raise UnsupportedError(f"{name}: an option has a tangent, but only inputs may have one.")
    floats = (v for v in values if torch.is_tensor(v) and v.is_floating_point())
    first, specs = next(floats, values[0]), operator._signature.inputs
    arrays = [
        as_tensor(name, spec.name, v, spec.kind, first)
        for spec, v in zip(specs, values, strict=True)
    ]
    options = kwargs | numbers_in(kwargs)
    return Call(operator, options, operator._fingerprint()).value(
        graphs.autocast(arrays, operator._autocast())
    )
