"""Matrix products, for where the array library's fall short on the CPU.

Libraries round a bfloat16 product's sums, or else use no matrix unit, and PyTorch's leaves AMD's
AVX-512 unused. Each of `KERNELS`, which `linear_cross_entropy` calls, takes the right operand
first, since that one always has the inputs' type, and adds `old` if it is given.
"""

from collections.abc import Callable
from typing import Any

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced
from tvmops.ops._heads import logits_of
from tvmops.ops._rows import Tensor, over


def _product(shape: Any, depth: Any, term: Callable[..., Tensor], old: Tensor | None) -> Tensor:
    total = te.compute(shape, lambda i, j: over(te.sum, depth, lambda k: term(i, j, k)), "product")
    return te.unrounded(total if old is None else te.compute(shape, lambda *p: old(*p) + total(*p)))


@declare_traced(b="k n", a="m k", old="m n")
def product(b: Tensor, a: Tensor, old: Tensor | None = None) -> Tensor:
    return _product((a.shape[0], b.shape[1]), b.shape[0], lambda i, j, k: a[i, k] * b[k, j], old)


@declare_traced(b="n k", a="m k", old="m n")
def product_of_rows(b: Tensor, a: Tensor, old: Tensor | None = None) -> Tensor:
    return _product((a.shape[0], b.shape[0]), b.shape[1], lambda i, j, k: a[i, k] * b[j, k], old)


@declare_traced(b="k n", a="k m", old="m n")
def product_of_columns(b: Tensor, a: Tensor, old: Tensor | None = None) -> Tensor:
    return _product((a.shape[1], b.shape[1]), b.shape[0], lambda i, j, k: a[k, i] * b[k, j], old)


KERNELS = product, product_of_rows, product_of_columns


@declare_traced(x="*rows inputs", weight="outputs inputs", bias="outputs")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for the layers of a patched model."""
    total = logits_of(x, weight)
    return total if bias is None else te.compute(total.shape, lambda r, c: total[r, c] + bias[c])
