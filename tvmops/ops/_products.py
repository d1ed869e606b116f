"""The matrix products of `linear_cross_entropy`, for bfloat16 on the CPU.

Array libraries round such a product's sums to bfloat16, or else use no matrix unit. Each of these
takes the right operand first, since that one is always bfloat16, and adds `old` if it is given.
"""

from collections.abc import Callable
from typing import Any

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced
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
