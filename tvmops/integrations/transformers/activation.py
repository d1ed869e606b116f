"""Replaces an MLP's activation, and fuses it with the product that gates it."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from transformers.activations import ACT2CLS

from tvmops.integrations.transformers.deferred import Args, Deferred
from tvmops.integrations.transformers.recomputing import repeatable
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    is_recorded_eagerly,
    needs_its_result,
    takes,
)
from tvmops.ops.gated_activation import gated_activation

_FUNCTIONS: dict[str, Forward] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_LIBRARYS = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())


def proposals(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Replacement]:
    if len(args) != 1 or kwargs or list(module.children()):
        return []
    names = [] if module.state_dict() else _functions_like(module)
    if not names and isinstance(module, _LIBRARYS):
        raise Declined("it is neither SiLU nor GELU")
    return [Activation(name, gated) for name in names for gated in (True, False)]


def _functions_like(module: Module) -> list[str]:
    """The two GELUs are too close for the usual comparison, so this one is finer."""
    x = torch.cat([torch.linspace(-8, 8, 257), torch.tensor([-1e4, -30, 30, 1e4])])
    try:
        y = module(x.clone())
        return [name for name, f in _FUNCTIONS.items() if torch.allclose(y, f(x), 1e-6, 2e-6)]
    except Exception:  # It is no function of single elements.
        return []


@dataclass(frozen=True)
class Activation(Replacement):
    function: str
    gated: bool
    needs_parent: ClassVar[bool] = True

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not (is_recorded_eagerly() and takes(args[0])):
            return forward(module, *args, **kwargs)
        (gate,) = args
        if self.gated and not needs_its_result(module) and "forward" not in vars(module):
            return _Gate(forward, module, gate, self.function)
        ones = gate.new_ones(gate.shape[-1:]).expand_as(gate)
        return repeatable(gated_activation, gate, ones, activation=self.function)


class _Gate(Deferred):
    def __init__(self, forward: Forward, module: Module, gate: Any, activation: str) -> None:
        super().__init__(forward, (module, gate), {})
        self._gate, self._activation = gate, activation

    def fused(self, name: str, function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        if name not in ("mul", "rmul") or len(args) != 2 or kwargs:
            return None
        gate, value = self._gate, args[args[0] is self]
        if not takes(value) or (value.shape, value.dtype) != (gate.shape, gate.dtype):
            return None
        return repeatable(gated_activation, gate, value, activation=self._activation)
