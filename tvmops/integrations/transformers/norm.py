"""Replaces an RMS norm."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from tvmops.integrations.transformers.recomputing import repeatable
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    is_recorded_eagerly,
    takes,
)
from tvmops.ops.rms_norm import rms_norm


def proposals(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Replacement]:
    """A norm has no layers inside, and a small number among its settings."""
    small = [name for name, v in vars(module).items() if isinstance(v, float) and 0 < v < 1]
    gains = dict(module.named_parameters())
    if list(module.children()):
        return []
    is_alone = small and gains and len(args) == 1 and not kwargs
    if is_alone and [gain.shape for gain in gains.values()] == [args[0].shape[-1:]]:
        return [Norm(gain, eps, offset) for gain in gains for eps in small for offset in (0.0, 1.0)]
    if "norm" in type(module).__name__.lower():
        raise Declined("it is not an RMS norm with one gain for each column")
    return []


@dataclass(frozen=True)
class Norm(Replacement):
    gain: str  # This and `eps` name attributes, which each call reads.
    eps: str
    offset: float
    scales: ClassVar[tuple[float, ...]] = (1.0, 1e-3, 1e-6, 1e4)  # Only small rows show `eps`.

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        gain = getattr(module, self.gain)
        if len(args) != 1 or kwargs or not (is_recorded_eagerly() and takes(args[0], gain)):
            return forward(module, *args, **kwargs)
        (x,) = args
        dtype = x.dtype
        if gain.dtype != dtype or torch.is_autocast_enabled("cpu"):
            dtype = forward(module, x.new_empty((0, *x.shape[1:]))).dtype  # Models differ in this.
        x = x.to(torch.promote_types(x.dtype, dtype))
        eps = getattr(module, self.eps)
        return repeatable(rms_norm, x, gain, eps=eps, offset=self.offset).to(dtype)
