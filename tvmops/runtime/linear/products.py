"""The array library's matrix product, which adds into an array that is already there."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.errors import UnsupportedError
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.libraries import library_of
from tvmops.runtime.linear.signature import NAME
from tvmops.runtime.operator import Operator

Kernels = Sequence[Operator[...]]  # Of (b, a, old): `a @ b`, `a @ b.T` and `a.T @ b`, plus `old`.


class Products:
    """Products of two `operand` arrays, summed in the compute type."""

    library: Any = np
    adds_in_place = False
    is_slow = False  # Beside our own kernels.
    strip = sys.maxsize  # The most classes that one product should take.

    def __init__(self, backend: ArrayBackend, operand: np.dtype) -> None:
        self.backend, self.operand = backend, operand

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Keep the library from recording, narrowing or warning of what is done here."""
        with np.errstate(all="ignore"):
            yield

    def cast(self, array: Any) -> Any:
        """Return an array as an operand, with a copy only if the library needs one."""
        return array if self.takes(array) else self.backend.readable(array, self.operand)

    def takes(self, array: Any) -> bool:
        """Tell whether the library multiplies a matrix as it is, with no copy of its own."""
        backend = self.backend
        return any(backend.geometry(view).is_clean(self.operand) for view in (array, array.T))

    def multiply(self, out: Any, a: Any, b: Any, add: bool) -> None:
        if add:
            out += a @ b
        else:
            np.matmul(a, b, out=out)


class KernelProducts(Products):
    """The package's own kernels, which take bfloat16 and float32 operands as they are."""

    adds_in_place = True

    def __init__(self, usual: Products, kernels: Kernels) -> None:
        super().__init__(usual.backend, usual.operand)
        self.library, self._usual, self._kernels = usual.library, usual, kernels

    def quiet(self) -> Any:
        return self._usual.quiet()

    def takes(self, array: Any) -> bool:
        return self._is_dense(array) or self._is_dense(array.T)

    def cast(self, array: Any) -> Any:
        return (
            array if self.takes(array) else self.backend.copy(array, self.backend.layout(array)[1])
        )

    def multiply(self, out: Any, a: Any, b: Any, add: bool) -> None:
        plain, of_rows, of_columns = self._kernels
        if self._is_dense(b.T) and not self._is_dense(b):
            kernel, b = of_rows, b.T
        else:
            down, across = self.backend.geometry(a).strides
            kernel, a = (plain, a) if across <= down else (of_columns, a.T)
        kernel._evaluate(self.backend, (b, a, out if add else None), {}, out)

    def _is_dense(self, array: Any) -> bool:
        return self.backend.is_clean(array, self.backend.layout(array)[1])


def products_for(backend: ArrayBackend, hidden: Any, matrix: Any, real: np.dtype) -> Products:
    if backend is HOST:
        return Products(backend, real)
    library = library_of(hidden)
    if not (library and (products := library.products(backend, hidden, matrix, real))):
        raise UnsupportedError(
            f"{NAME}: hidden is {backend}, but must be a NumPy array or a PyTorch tensor."
        )
    return products
