"""Calls that PyTorch can differentiate again, in either mode, and map.

Two functions are enough: an operator's `Value`, and its `Gradients`. With T the operator of the
tangents, the gradients' product with a direction c is the upstream's with T(x, c). So each
derivative of one of the two is one of the two again, for the operator or for T.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from tvmops.integrations.batching import Batch
from tvmops.integrations.torch.legacy_vmap import through_legacy_vmap
from tvmops.runtime.derived import Tangent
from tvmops.runtime.differentiable import (
    Arrays,
    Backward,
    Differentiable,
    Options,
    Positions,
    as_tuple,
)

# An outer vmap has no rule for the alias `torch.moveaxis`.
_AXES = SimpleNamespace(moveaxis=torch.movedim, broadcast_to=torch.broadcast_to)


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_last_pass(upstreams: Sequence[Any]) -> bool:
    """Tell whether a backward pass is neither recorded nor mapped, so a kernel can just run."""
    mapped = any(u is not None and is_legacy_batchedtensor(u) for u in upstreams)
    return not (mapped or torch.is_grad_enabled() or is_transformed())


@dataclass(frozen=True)
class Call:
    """What is no tensor. PyTorch would look inside a tuple or a dict.

    `fingerprint` is the operator's at the first call. That call may have `planned` its gradients.
    """

    operator: Differentiable[...]
    options: Options
    fingerprint: Hashable
    wrt: Positions = ()
    is_tuple: bool = False
    planned: Backward | None = None

    def value(self, arrays: Arrays) -> Any:
        return through_legacy_vmap(lambda *own: Value.apply(self, *own), arrays)

    def gradients(self, arrays: Arrays, upstreams: Arrays, wrt: Positions) -> Arrays:
        """Return one for each input, or None where it is not in `wrt`, or nothing arrives."""
        if not wrt or all(upstream is None for upstream in upstreams):
            return [None] * len(arrays)
        call = replace(self, wrt=wrt)
        found = through_legacy_vmap(lambda *own: Gradients.apply(call, *own), [*arrays, *upstreams])
        return list(map(dict(zip(wrt, found, strict=True)).get, range(len(arrays))))

    def along(self, arrays: Arrays, directions: Mapping[int, Any]) -> tuple["Call", Arrays] | None:
        """Return the call of T and its inputs, unless every direction is None."""
        if not (given := {place: own for place, own in directions.items() if own is not None}):
            return None
        inputs = self.operator._tangent_inputs(arrays, given, torch.zeros_like)
        return replace(self, operator=self.operator._derive(Tangent()), planned=None), inputs

    def mapped(self, batch: Batch) -> "Call":
        return replace(self, operator=batch.operator, options=batch.options, planned=None)

    def bound(self, arrays: Arrays) -> tuple[Any, Arrays, Options]:
        self.operator._check_unchanged(self.fingerprint)
        named = dict(zip(self.operator._names, arrays, strict=True))
        return *self.operator._bind((), named), self.options


def _tangents(value: Any) -> tuple[Any, ...]:
    return tuple(each if each.is_floating_point() else None for each in as_tuple(value))


def _needed(context: Any, count: int) -> Positions:
    return tuple(place for place in range(count) if context.needs_input_grad[1 + place])


def _keep(context: Any, call: Call, tensors: Arrays) -> None:
    context.call = call
    context.set_materialize_grads(False)
    context.save_for_backward(*tensors)
    context.save_for_forward(*tensors)


@contextmanager
def _primals(context: Any) -> Iterator[Arrays]:
    """PyTorch turns forward mode off in a `jvp`, so an outer level would take it for a constant."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [
            forward_ad.unpack_dual(t).primal if t is not None and t.is_floating_point() else t
            for t in context.saved_tensors
        ]


class Value(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *arrays: Any) -> Any:
        return call.operator._evaluate(*call.bound(arrays))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], value: Any) -> None:
        _keep(context, replace(inputs[0], is_tuple=isinstance(value, tuple)), inputs[1:])
        context.mark_non_differentiable(*(v for v in as_tuple(value) if not v.is_floating_point()))

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Any, ...]:
        arrays = context.saved_tensors
        return None, *context.call.gradients(arrays, upstreams, _needed(context, len(arrays)))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        with _primals(context) as arrays:
            call, inputs = context.call.along(arrays, dict(enumerate(tangents)))
            found = _tangents(call.value(inputs))
        return found if call.is_tuple else found[0]

    @staticmethod
    def vmap(info: Any, places: Sequence[Any], call: Call, *arrays: Any) -> tuple[Any, int]:
        batch = Batch(_AXES, call.operator, call.options, arrays, places[1:], info.batch_size)
        value = call.mapped(batch).value(batch.inputs)
        return value if isinstance(value, tuple) else batch.results([value])[0], 0


class Gradients(torch.autograd.Function):
    """It takes the inputs, and then an upstream or None for each result."""

    @staticmethod
    def forward(call: Call, *tensors: Any) -> tuple[Any, ...]:
        arrays, upstreams = _split(call, tensors)
        upstream = upstreams if call.is_tuple else upstreams[0]
        if call.planned:
            return call.planned(arrays, upstream)
        return call.operator._gradients(*call.bound(arrays), call.wrt, upstream)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], gradients: Any) -> None:
        _keep(context, inputs[0], inputs[1:])

    @staticmethod
    def backward(context: Any, *directions: Any) -> tuple[Any, ...]:
        arrays, upstreams = _split(call := context.call, context.saved_tensors)
        found = [None] * len(context.needs_input_grad)
        if along := call.along(arrays, dict(zip(call.wrt, directions, strict=True))):
            (tangent, inputs), count = along, len(arrays)
            wrt, of_upstreams = _needed(context, count), context.needs_input_grad[1 + count :]
            found[1 : 1 + count] = tangent.gradients(inputs, upstreams, wrt)[:count]
            if any(of_upstreams):
                moved = zip(_tangents(tangent.value(inputs)), of_upstreams, strict=True)
                found[1 + count :] = [each if needed else None for each, needed in moved]
        return tuple(found)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        call: Call = context.call
        with _primals(context) as tensors:
            (arrays, upstreams), moves = _split(call, tensors), _split(call, tangents)
            parts = [call.gradients(arrays, moves[1], call.wrt)]
            if along := call.along(arrays, dict(enumerate(moves[0]))):
                parts.append(along[0].gradients(along[1], upstreams, call.wrt))
            terms = ([part[n] for part in parts if part[n] is not None] for n in call.wrt)
            return tuple(sum(own[1:], own[0]) for own in terms)

    @staticmethod
    def vmap(info: Any, places: Sequence[Any], call: Call, *tensors: Any) -> tuple[Any, int]:
        (arrays, upstreams), (own, others) = _split(call, tensors), _split(call, places[1:])
        batch = Batch(_AXES, call.operator, call.options, arrays, own, info.batch_size, call.wrt)
        found = call.mapped(batch).gradients(
            batch.inputs, batch.upstreams(upstreams, others), call.wrt
        )
        return tuple(batch.gradient(place, found[place]) for place in call.wrt), 0


def _split(call: Call, tensors: Arrays) -> tuple[Arrays, Arrays]:
    count = len(call.operator._names)
    return tensors[:count], tensors[count:]
