"""PyTorch's matrix product, for `linear_cross_entropy`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.linear.products import Products
from tvmops.runtime.processor import model_name, runnable_levels

# PyTorch's CPU library (MKL) is faster on such strips of the classes than on all at once.
CLASSES_FOR_EACH_THREAD = 128


@functools.cache
def has_slow_blas() -> bool:
    """MKL uses AVX-512 only on Intel's processors, so our float32 products beat it on AMD's."""
    is_wide = runnable_levels()[0] == "x86-64-v4"
    return is_wide and torch.backends.mkl.is_available() and "AMD" in model_name()


class TorchProducts(Products):
    library = torch

    def __init__(self, backend: ArrayBackend, operand: np.dtype) -> None:
        super().__init__(backend, operand)
        # Before 2.10, addmm needs an accumulator of the operands' type, whatever `out_dtype` is.
        self.adds_in_place = operand.itemsize > 2 or torch.__version__ >= (2, 10)
        if backend.gpu is None:
            self.strip = CLASSES_FOR_EACH_THREAD * torch.get_num_threads()
            self.is_slow = has_slow_blas()

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        with torch.no_grad():  # Autocast leaves alone a product that has an `out`.
            yield

    def multiply(self, out: Any, a: Any, b: Any, add: bool) -> None:
        wider = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
        if self.adds_in_place:
            torch.addmm(out, a, b, **wider, beta=int(add), out=out)
        elif add:
            out += torch.mm(a, b, **wider)
        else:
            torch.mm(a, b, **wider, out=out)


def products_for(backend: ArrayBackend, hidden: Any, matrix: Any, real: np.dtype) -> Products:
    """A GPU multiplies 16-bit arrays as they are. The CPU's libraries would round their sums."""
    narrow = backend.gpu is not None and hidden.dtype == matrix.dtype
    return TorchProducts(backend, backend.layout(hidden)[1] if narrow else real)
