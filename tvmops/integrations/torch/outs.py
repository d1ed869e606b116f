"""`out=` under autograd and in a traced graph. Dynamo traces this file: see `graphs.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.outs import one_each
from tvmops.runtime.symbolic import differ


def refuse_recorded(operator: str, arrays: Sequence[Any], out: Any) -> None:
    tensors = (*arrays, *(out if isinstance(out, (tuple, list)) else (out,)))
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
        raise InvalidArgumentError(
            f"{operator}: out is given and a tensor requires a gradient, but autograd cannot "
            "record such a call. Drop out=, or make the call under torch.no_grad()."
        )


def copy_into(operator: str, out: Any, value: Any) -> Any:
    """Finish a traced call. The compiler may then save the copies."""
    is_tuple = isinstance(value, tuple)
    results = value if is_tuple else (value,)
    pairs = list(zip(one_each(operator, out, len(results), is_tuple), results, strict=True))
    for (name, given), result in pairs:
        if given is not None and not _fits(given, result):
            raise InvalidArgumentError(
                f"{operator}: {name} must be a tensor with the result's type, shape and device."
            )
    done = [result if given is None else given.copy_(result) for (_, given), result in pairs]
    return tuple(done) if is_tuple else done[0]


def _fits(given: Any, result: Any) -> bool:
    if not isinstance(given, torch.Tensor) or differ(given.shape, result.shape):
        return False
    return given.dtype == result.dtype and given.device == result.device
