"""The fused loss with PyTorch's own bfloat16 products, which the unpatched head would use.

They round each sum to bfloat16, so `linear_cross_entropy` itself avoids them. But a processor with
bfloat16 instructions runs them at twice the speed of float32.
"""

from typing import Any

import torch

from tvmops.integrations.torch.products import TorchProducts
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.dtypes import numpy_type
from tvmops.runtime.linear.operator import LinearCrossEntropy
from tvmops.runtime.linear.products import Products
from tvmops.runtime.linear.signature import LinearCall
from tvmops.runtime.processor import has_bfloat16

IS_FASTER = has_bfloat16() and torch.backends.mkldnn.is_available()
_CLASSES_IN_A_STRIP = 2048  # Its rounded sums are still in the cache when they are widened.


class _RoundedProducts(TorchProducts):
    def __init__(self, backend: ArrayBackend) -> None:
        super().__init__(backend, numpy_type("bfloat16"))
        self.strip = _CLASSES_IN_A_STRIP

    def multiply(self, out: Any, a: Any, b: Any, add: bool) -> None:
        with torch.autocast("cpu", enabled=False):
            (out.add_ if add else out.copy_)(a @ b)


class _RoundedLoss(LinearCrossEntropy):
    def cache_key(self) -> str:
        return "rounded"

    def _prepare(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[LinearCall, Products]:
        return super()._prepare(backend, arrays, options, wrt)[0], _RoundedProducts(backend)


linear_cross_entropy = _RoundedLoss(softmax_with_cross_entropy)
