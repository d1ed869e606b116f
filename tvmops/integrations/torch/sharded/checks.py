"""What one rank can check of a call alone, and the facts that it must share with the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed import tensor as dtensor

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.integrations.torch import graphs
from tvmops.integrations.torch.backends import HOST_TENSORS, is_dtensor, is_wrapper
from tvmops.integrations.torch.numbers import numbers_in
from tvmops.integrations.torch.sharded.agreement import Facts, digest
from tvmops.integrations.torch.sharded.shard import Shard, shard_of
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.differentiable import Arrays, Differentiable, Options, Positions
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.linear.operator import LinearCrossEntropy
from tvmops.runtime.linear.signature import BIAS, HIDDEN, LABELS, MATRIX, check, check_label_range
from tvmops.runtime.plan import request


@dataclass(frozen=True)
class ShardedCall:
    """A checked call, with the tensors as they were given. A whole matrix has no `shard`."""

    backend: ArrayBackend
    tensors: Arrays
    options: Options
    wrt: Positions
    shard: Shard | None
    facts: Facts


def local(value: Any) -> Any:
    """Return what this rank has of an argument, once any collective that fills it has ended."""
    value = value.to_local() if is_dtensor(value) else value
    return value.clone() if isinstance(value, torch.Tensor) and is_wrapper(value) else value


def is_sharded(value: Any) -> bool:
    return is_dtensor(value) and not all(p.is_replicate() for p in value.placements)


def checked(
    operator: Differentiable[...], mesh: Any, args: tuple[Any, ...], kwargs: Options
) -> ShardedCall:
    name, signature, options = operator.__name__, operator._signature, dict(kwargs)
    if options.pop("out", None) is not None:
        raise UnsupportedError(f"{name}: a call with a DTensor takes no out.")
    given = dict(zip(operator._names, operator._inputs(args, options), strict=True))
    shard = _check_placements(name, mesh, given)
    backend, arrays = operator._bind((), {key: local(value) for key, value in given.items()})
    pairs = zip(given.values(), arrays, strict=True)
    tensors = [value if isinstance(value, torch.Tensor) else array for value, array in pairs]
    tensors = list(graphs.autocast(tensors, operator._autocast()))
    tracked = (i for i, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad)
    wrt = tuple(tracked) if torch.is_grad_enabled() else ()
    layouts = tuple(None if tensor is None else backend.layout(tensor) for tensor in tensors)
    options |= numbers_in(options)
    if isinstance(operator, LinearCrossEntropy):
        options = check(signature, layouts, options, wrt).options
    else:
        options = request(signature, layouts, wrt, options).options
    _check_labels(name, arrays[LABELS].cpu(), len(tensors[MATRIX]), options["ignore_index"])

    facts = {"the operator": name}
    for position, key in enumerate(operator._names):
        facts[key] = _describe(tensors[position])
        if position not in (HIDDEN, MATRIX, BIAS) and arrays[position] is not None:
            data = HOST_TENSORS.numpy(arrays[position].cpu()).tobytes()
            facts[f"the values of {key}"] = f"digest {digest(data).hex()}"
    facts["the gradients to compute"] = ", ".join(operator._names[i] for i in wrt) or "none"
    facts |= {key: repr(value) for key, value in options.items()}
    return ShardedCall(backend, tensors, options, wrt, shard, facts)


def _check_placements(operator: str, mesh: Any, given: dict[str, Any]) -> Shard | None:
    matrix, shard = given["matrix"], None
    for name, value in given.items():
        if is_dtensor(value) and value.device_mesh != mesh:
            raise InvalidArgumentError(
                f"{operator}: {name} is on another mesh, but a call's DTensors must share one."
            )
    if is_sharded(matrix):
        split = [(d, p) for d, p in enumerate(matrix.placements) if not p.is_replicate()]
        (dimension, placement), *others = split
        if others or type(placement) is not dtensor.Shard or placement.dim:
            raise UnsupportedError(
                f"{operator}: matrix has placements {matrix.placements}, but must be Shard(0) on "
                "one dimension of its mesh and Replicate on any others. Redistribute it."
            )
        shard = shard_of(mesh, dimension, len(matrix))
    for name, value in given.items():
        if not is_dtensor(value):
            continue
        shape = tuple(value.shape)
        if is_sharded(value):
            if not (shard and name in ("matrix", "bias") and value.placements == matrix.placements):
                also = ", or sharded as the matrix is" if name == "bias" else ""
                raise UnsupportedError(
                    f"{operator}: {name} has placements {value.placements}, but must be "
                    f"replicated{also}. Redistribute it."
                )
            own = shard_of(mesh, dimension, len(value))
            shape = (own.stop - own.start, *shape[1:])
        if (found := tuple(value.to_local().shape)) != shape:
            raise InvalidArgumentError(
                f"{operator}: {name} has shape {tuple(value.shape)}, so the rank's part must have "
                f"shape {shape}, but has {found}. Split it as torch.chunk does, and give "
                "DTensor.from_local the whole shape and stride."
            )
    return shard


def _check_labels(operator: str, labels: Any, classes: int, ignore_index: int) -> None:
    if labels.is_floating_point():
        raise UnsupportedError(
            f"{operator}: labels are soft, but a call with a DTensor takes only class indices."
        )
    indices = HOST_TENSORS.readable(labels, np.dtype(INDEX))
    check_label_range(operator, classes, ignore_index, *map(HOST_TENSORS.numpy, (labels, indices)))


def _describe(tensor: Any) -> str:
    if tensor is None:
        return "None"
    kind = f"a DTensor {tensor.placements}" if is_dtensor(tensor) else "a tensor"
    return f"{kind} of {str(tensor.dtype).removeprefix('torch.')} with shape {tuple(tensor.shape)}"
