"""Replaces attention, through the registry of attention functions in transformers."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from tvmops.integrations.torch.autograd import call
from tvmops.integrations.torch.derivatives import is_transformed
from tvmops.integrations.torch.sdpa import autocast, autocast_type
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    needs_its_result,
    own_forward,
    takes,
)
from tvmops.integrations.transformers.rotary import globals_of, registry_in
from tvmops.ops.attention import attention

_NAME = "tvmops"
_UNDERSTOOD = {"dropout", "scaling", "is_causal", "softcap", "kwargs"}
_last_hiding = WeakIdKeyDictionary()  # What `_hiding` last gave, for as long as its mask lives.


def proposals(module: Module, *_: Any) -> list[Replacement]:
    forward = own_forward(module)
    read = globals_of(forward)
    registry = registry_in(read)
    if registry is None or not hasattr(module, "config"):
        if [m for m in module.modules() if type(m).__name__.endswith("Attention")] == [module]:
            raise Declined("it does not use the attention interface of transformers")
        return []
    name = module.config._attn_implementation
    former = {"sdpa": registry["sdpa"], "eager": read.get("eager_attention_forward")}.get(name)
    if former is None or name in inspect.unwrap(forward).__code__.co_consts:
        raise Declined(f"it has code of its own for {name} attention")
    options = list(inspect.signature(former).parameters)[5:]  # After the module and its arrays.
    unknown = {*options, "output_attentions"} - _UNDERSTOOD
    if "softcap" not in options:  # It would ignore a cap, which we would apply.
        unknown.add("softcap")
    return [Attention(name, former, tuple(sorted(unknown)))]


@dataclass(frozen=True)
class Attention(Replacement):
    """The model still makes its masks for `former`, which also takes the calls that we leave."""

    name: str
    former: Forward
    unknown: tuple[str, ...]  # The options that send a call to `former`.
    unused: ClassVar[str] = "it has dropout, or an option that our kernel lacks"

    def install(self, module: Module) -> None:
        own = module.config
        module.config = Config(own.shared if isinstance(own, Config) else own, self)


class Config:
    """One layer's view of the model's config, which other models may share."""

    shared: Any
    replacement: Attention

    def __init__(self, shared: Any, replacement: Attention) -> None:
        vars(self).update(shared=shared, replacement=replacement)

    @property
    def _attn_implementation(self) -> str:
        chosen = self.shared._attn_implementation
        return _NAME if chosen == self.replacement.name else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Copying asks for these before there is a `shared`.
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared, name, value)


def _attend(
    module: Module, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, Any]:
    """Dropout stays with PyTorch, since our kernel would drop other weights."""
    own, mask = module.config.replacement, attention_mask
    is_eager = own.name == "eager"
    if (
        not (module.training and torch.is_grad_enabled() and takes(query, key, value, mask))
        or any(options.get(name) is not None and options[name] is not False for name in own.unknown)
        or options.get("dropout")
        or (is_eager and _shows_weights(module))
        or not _fits(query, key, value, mask, takes_bools=not is_eager)
    ):
        return own.former(module, query, key, value, mask, **options)
    causal = False
    if mask is None and not is_eager and query.shape[2] > 1:
        asked = options.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    if mask is not None and mask.is_floating_point():
        mask = _hiding(mask, mask.dtype if is_eager else autocast_type(mask))
    settings = {
        "causal": causal,
        "scale": options.get("scaling"),
        "softcap": options.get("softcap"),
    }
    mixed = call(attention, (autocast(query), autocast(key), autocast(value), mask), settings)
    return mixed.transpose(1, 2).contiguous(), None


def _shows_weights(module: Module) -> bool:
    """The hooks with which transformers collects outputs stay on, but are idle until asked."""
    return getattr(module.config, "output_attentions", False) or needs_its_result(
        module, ignoring="transformers."
    )


def _fits(query: Any, key: Any, value: Any, mask: Any, takes_bools: bool) -> bool:
    """Eager attention adds a mask of bools as numbers."""
    if not (mask is None or mask.is_floating_point() or (takes_bools and mask.dtype == torch.bool)):
        return False
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[:3] != value.shape[:3]:
        return False
    masks_all = mask is None or (mask.ndim == 4 and mask.shape[3] == key.shape[2])
    return masks_all and query.shape[0] == key.shape[0]


def _hiding(given: Any, dtype: torch.dtype) -> Any:
    """Make the lowest number -inf, so that tiles are skipped, unless a row has nothing else."""
    mask, lowest = given.to(dtype), torch.finfo(dtype).min
    new = mask.masked_fill((mask == lowest) & (mask.amax(3, keepdim=True) >= 0), -math.inf)
    if mask.requires_grad or torch.compiler.is_compiling() or is_transformed():
        return new
    # Each layer saves its mask, so they share one. But a caller may have refilled the given mask.
    if (last := _last_hiding.get(given)) is not None and last.dtype == dtype and last.equal(new):
        return last
    _last_hiding.clear()
    _last_hiding[given] = new
    return new


AttentionInterface.register(_NAME, _attend)
