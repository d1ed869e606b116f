"""Replaces a linear layer's products, on a processor where ours are the faster."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tvmops.integrations.torch.autograd import call
from tvmops.integrations.torch.products import has_slow_blas
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    own_forward,
    takes,
)
from tvmops.ops._products import linear

# On a Zen 5, ours breaks even at 16 to 24 rows, and on a layer of 128x128 at about 100.
FEWEST_FEATURES = 128
FEWEST_ROWS = 24


def proposals(module: Module, *_: Any) -> list[Replacement]:
    forward = own_forward(module)
    if forward not in (torch.nn.Linear.forward, Conv1D.forward):
        return []
    if min(module.weight.shape) < FEWEST_FEATURES:
        raise Declined("it is too small to gain")
    if not has_slow_blas():
        raise Declined("our products are used only on AMD processors with AVX-512")
    return [Linear(transposed=forward is Conv1D.forward)]


@dataclass(frozen=True)
class Linear(Replacement):
    transposed: bool

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        weight, bias = module.weight, module.bias
        if not (
            len(args) == 1
            and torch.is_grad_enabled()
            and takes(args[0], weight, bias)
            and args[0].dtype == weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and args[0].numel() >= FEWEST_ROWS * args[0].shape[-1]
        ):
            return forward(module, *args, **kwargs)
        return call(linear, (args[0], weight.T if self.transposed else weight, bias), {})
