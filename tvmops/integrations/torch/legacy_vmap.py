"""`is_grads_batched` and `vectorize` use an older vmap, which takes no rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _vmapmode_decrement_nesting, _vmapmode_increment_nesting
from torch._C._functorch import is_legacy_batchedtensor

from tvmops.runtime.differentiable import Arrays


def through_legacy_vmap(function: Callable[..., Any], tensors: Arrays) -> Any:
    """Apply a function, under `torch.vmap` in the place of each level of the older one."""
    mapped = [t is not None and is_legacy_batchedtensor(t) for t in tensors]
    if not any(mapped):
        return function(*tensors)
    level = _vmapmode_increment_nesting() - 1
    _vmapmode_decrement_nesting()
    # One that lacks the innermost level gets an axis of 1.
    plain = [
        torch._remove_batch_dim(t, level, 1, 0) if m else t
        for t, m in zip(tensors, mapped, strict=True)
    ]
    _vmapmode_decrement_nesting()
    try:
        size = next((len(t) for t, m in zip(plain, mapped, strict=True) if m and len(t) != 1), 1)
        plain = [
            t.expand(size, *t.shape[1:]) if m else t for t, m in zip(plain, mapped, strict=True)
        ]
        places = tuple(0 if own else None for own in mapped)
        found = through_legacy_vmap(torch.vmap(function, places), plain)
    finally:
        _vmapmode_increment_nesting()
    if isinstance(found, tuple):
        return tuple(torch._add_batch_dim(each, 0, level) for each in found)
    return torch._add_batch_dim(found, 0, level)
