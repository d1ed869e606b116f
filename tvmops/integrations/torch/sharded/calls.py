"""A call with DTensors: the ranks agree on it, and autograd records each one's part."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tvmops.errors import Error, InvalidArgumentError, UnsupportedError
from tvmops.integrations.torch.backends import is_dtensor
from tvmops.integrations.torch.derivatives import is_last_pass
from tvmops.integrations.torch.graphs import NO_DTENSOR
from tvmops.integrations.torch.sharded.agreement import agree
from tvmops.integrations.torch.sharded.checks import ShardedCall, checked, is_sharded, local
from tvmops.integrations.torch.sharded.cross_entropy import ShardedCrossEntropy
from tvmops.integrations.torch.sharded.log_probs import ShardedLogProbs
from tvmops.integrations.torch.sharded.shard import Shard
from tvmops.integrations.torch.tracers import is_recorded
from tvmops.ops.linear_log_probs import linear_log_probs
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.differentiable import Arrays, Differentiable, Options, as_tuple
from tvmops.runtime.linear.operator import linear_of
from tvmops.runtime.linear.signature import BIAS, HIDDEN, MATRIX

# For each operator, what has its `_forward` for one rank's classes.
_SHARDED: dict[Any, Callable[[Shard], Any]] = {
    linear_of(softmax_with_cross_entropy): ShardedCrossEntropy,
    linear_log_probs: ShardedLogProbs,
}


def call(operator: Differentiable[...], args: tuple[Any, ...], kwargs: Options) -> Any:
    name = operator.__name__
    if operator not in _SHARDED:
        raise UnsupportedError(f"{name}: {NO_DTENSOR}")
    if is_recorded():
        raise UnsupportedError(
            f"{name}: a tracer cannot record a call with a DTensor. torch.compile runs it between "
            "two graphs."
        )
    matrix: Any = args[MATRIX] if len(args) > MATRIX else kwargs.get("matrix")
    mesh = next(filter(is_dtensor, (matrix, *args, *kwargs.values()))).device_mesh
    if mesh.get_coordinate() is None:
        raise InvalidArgumentError(f"{name}: this rank is not in the mesh of the call's DTensors.")
    try:
        own = checked(operator, mesh, args, kwargs)
    except Error as error:
        agree(name, mesh, error)
        raise
    agree(name, mesh, own.facts)
    return TvmopsSharded.apply(operator, own, *own.tensors)


class TvmopsSharded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: Any, call: ShardedCall, *tensors: Any) -> Any:
        head = _SHARDED[operator](call.shard) if call.shard else operator
        arrays = _parts(call.shard, tensors)
        value, residuals, backward = head._forward(call.backend, arrays, call.options, call.wrt)
        context.details = operator, call.backend, call.shard, call.wrt, backward
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors, *residuals)
        results = tuple(_placed_as(tensors[HIDDEN], v, v.shape) for v in as_tuple(value))
        return results if isinstance(value, tuple) else results[0]

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Any, ...]:
        operator, backend, shard, wrt, backward = context.details
        backend.check_untraced(operator.__name__)
        if not is_last_pass(upstreams):
            raise UnsupportedError(
                f"{operator.__name__}: a call with a DTensor has only first derivatives, so its "
                "backward pass cannot be recorded, as with create_graph=True, or mapped."
            )
        saved, count = context.saved_tensors, len(operator._names)
        given = tuple(local(u.full_tensor() if is_dtensor(u) else u) for u in upstreams)
        kept = [*_parts(shard, saved[:count]), *saved[count:]]
        found = dict(zip(wrt, backward(kept, given if len(given) > 1 else given[0]), strict=True))
        if shard and BIAS in found and not is_sharded(saved[BIAS]):
            found[BIAS] = shard.whole(found[BIAS])
        gradients = {i: _placed_as(saved[i], part, saved[i].shape) for i, part in found.items()}
        return None, None, *map(gradients.get, range(count))


def _parts(shard: Shard | None, tensors: Arrays) -> list[Any]:
    """Return plain tensors, with only this rank's classes of the matrix and the bias."""
    arrays = [None if tensor is None else local(tensor).detach() for tensor in tensors]
    if shard and arrays[BIAS] is not None and not is_sharded(tensors[BIAS]):
        arrays[BIAS] = shard.own(arrays[BIAS])
    return arrays


def _placed_as(model: Any, part: Any, shape: Any) -> Any:
    """Return this rank's part of a contiguous tensor as a DTensor, if the model is one."""
    if not is_dtensor(model):
        return part
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, model.device_mesh, model.placements, shape=shape, stride=stride)
