"""Has the backward pass compute cheap results again, where autograd would keep them.

A norm, a gated activation and RoPE keep their inputs anyway, and take one pass over them. Their
results, which the next products would keep, are over a third of a layer's memory.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tvmops.integrations.torch.backends import FILLS_HOLES
from tvmops.integrations.torch.derivatives import is_transformed
from tvmops.integrations.transformers.replacement import (
    Forward,
    Module,
    Replacement,
    is_recorded_eagerly,
)

Recipe = Callable[[], Any]
# For a result's storage: the version of its content that a recipe gives, and the recipe.
_RECIPES: weakref.WeakKeyDictionary[Any, tuple[int, Recipe]] = weakref.WeakKeyDictionary()


def repeatable(operator: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Make a call, and note how to make it again."""
    result = operator(*inputs, **options)
    if result.requires_grad and not is_transformed():
        # FSDP frees a parameter's memory between the passes, so a gain is copied.
        kept = [x.detach().clone() if x.ndim == 1 else x.detach() for x in inputs]
        recipe = functools.partial(operator, *kept, **options)
        _RECIPES[result.untyped_storage()] = result._version, recipe
    return result


class Recomputing(Replacement):
    """It yields to the caller's own hooks on saved tensors, and to checkpointing's."""

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_recorded_eagerly() and _may_hook() and next(module.parameters()).is_cpu):
            return forward(module, *args, **kwargs)
        before = FILLS_HOLES.set(True)
        try:
            with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
                return forward(module, *args, **kwargs)
        finally:
            FILLS_HOLES.reset(before)


def _may_hook() -> bool:
    """PyTorch has no public way to ask these."""
    is_free = torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    return is_free and torch._C._autograd._saved_tensors_hooks_is_enabled() and not is_transformed()


def _pack(tensor: Any) -> Recipe:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    known = _RECIPES.get(tensor.untyped_storage()) if is_plain else None
    if known and known[0] == tensor._version:
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return functools.partial(_computed_again, known[1], *view)
    return functools.partial(_unchanged, tensor.detach(), tensor._version)


def _unpack(recipe: Recipe) -> Any:
    return recipe()


def _computed_again(recipe: Recipe, dtype: Any, *view: Any) -> Any:
    return recipe().view(dtype).as_strided(*view)


def _unchanged(tensor: Any, version: int) -> Any:
    """Autograd leaves this test to the hooks."""
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that the backward pass needs has been "
            "modified by an inplace operation."
        )
    return tensor
