"""PyTorch's arguments for attention, brought to the four axes of `tvmops.attention`."""

import math
from typing import Any

import torch

from tvmops.errors import InvalidArgumentError
from tvmops.integrations.torch.autograd import call
from tvmops.ops.attention import attention, attention_with_dropout
from tvmops.runtime.symbolic import differ

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`."""
    if not 0 <= dropout_p <= 1:
        raise InvalidArgumentError(f"{_NAME}: dropout_p is {dropout_p}, but must be from 0 to 1.")
    arrays = {"query": query, "key": key, "value": value}
    for name, array in arrays.items():
        if not isinstance(array, torch.Tensor) or array.ndim < 2:
            raise InvalidArgumentError(f"{_NAME}: {name} must be a tensor of at least two axes.")
    if not isinstance(attn_mask, torch.Tensor | None):
        raise InvalidArgumentError(f"{_NAME}: attn_mask must be a tensor or None.")
    if type(attn_mask).__name__ == "CausalBias":  # It only describes a mask, and holds no values.
        attn_mask, is_causal = _described(attn_mask, query, is_causal)
    rank = max(array.ndim for array in arrays.values())
    q, k, v = (_with_rank(autocast(array), max(rank, 4)) for array in arrays.values())
    grouped = [x.shape[-3] for x in (k, v)] if enable_gqa else []
    try:
        *batch, heads = torch.broadcast_shapes(
            q.shape[:-2], *((*x.shape[:-3], 1 if grouped else x.shape[-3]) for x in (k, v))
        )
    except (RuntimeError, ValueError):
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
        raise InvalidArgumentError(
            f"{_NAME}: the shapes are {shapes}, whose leading axes do not broadcast."
            + " For fewer heads of keys and values, pass enable_gqa=True." * (not enable_gqa)
        ) from None
    if differ((k.shape[-3],), (v.shape[-3],)):
        groups = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(groups // max(x.shape[-3], 1), -3) for x in (k, v))
    q = q.expand(*q.shape[:-3], heads, -1, -1)
    if attn_mask is not None and attn_mask.ndim > max(rank, 4):
        raise InvalidArgumentError(f"{_NAME}: attn_mask has more axes than the scores.")
    mask = None if attn_mask is None else autocast(attn_mask)  # The lowest float32 becomes -inf.
    mask = mask if mask is None or mask.ndim < 4 else _flat(mask, batch, True)
    given, options = [_flat(x, batch) for x in (q, k, v)], {"causal": is_causal, "scale": scale}
    if dropout_p:  # The seed comes from PyTorch's generator, which checkpointing restores.
        seed = torch.randint(2**62, (), device=query.device)
        result = call(attention_with_dropout, (*given, seed, mask), options | {"p": dropout_p})
    else:
        result = call(attention, (*given, mask), options)
    shape = (*batch, *result.shape[1:])[-rank:]
    return result if rank == 4 else result.reshape(shape)


def _described(bias: Any, query: torch.Tensor, is_causal: bool) -> tuple[torch.Tensor | None, bool]:
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None, True
    return query.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries), is_causal


def _with_rank(array: torch.Tensor, rank: int) -> torch.Tensor:
    return array if array.ndim == rank else array[(None,) * (rank - array.ndim)]


def _flat(array: torch.Tensor, batch: list[int], may_be_one: bool = False) -> torch.Tensor:
    """Give an array one axis for the batch."""
    own = array.shape[:-3]
    if len(own) == len(batch) == 1 and (may_be_one or not differ(own, tuple(batch))):
        return array
    if may_be_one and not differ(own, (1,) * len(own)):
        return array.flatten(0, -4)
    return array.expand(*batch, *array.shape[-3:]).flatten(0, -4)


def autocast(array: torch.Tensor) -> torch.Tensor:
    return array if (dtype := autocast_type(array)) == array.dtype else array.to(dtype)


def autocast_type(array: torch.Tensor) -> torch.dtype:
    """Return the type in which a product of PyTorch's would take an array."""
    device = array.device.type
    narrows = not array.is_meta and torch.is_autocast_enabled(device)
    if narrows and array.is_floating_point() and array.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return array.dtype
