"""The array library's matrix product, which adds into an array that is already there."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tvmops.errors import UnsupportedError
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.libraries import library_of
from tvmops.runtime.linear.signature import NAME


class Products:
    """Products of two `operand` arrays, summed in the compute type."""

    library: Any = np
    adds_in_place = False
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


def products_for(backend: ArrayBackend, hidden: Any, matrix: Any, real: np.dtype) -> Products:
    if backend is HOST:
        return Products(backend, real)
    library = library_of(hidden)
    if not (library and (products := library.products(backend, hidden, matrix, real))):
        raise UnsupportedError(
            f"{NAME}: hidden is {backend}, but must be a NumPy array or a PyTorch tensor."
        )
    return products
