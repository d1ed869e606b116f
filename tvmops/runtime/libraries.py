"""The registry of array libraries other than NumPy. `tvmops/integrations/` fills it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.runtime.backend import ArrayBackend


class ArrayLibrary:
    """What the runtime asks of a library. No method is called until the caller has imported it."""

    module: str

    def owns(self, value: Any) -> bool:
        raise NotImplementedError

    def backend(self, operator: str, array: Any) -> ArrayBackend:
        raise NotImplementedError

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a plain call whose first array is this library's."""
        return operator._call(args, kwargs)

    def tracer(self, values: Sequence[Any]) -> Any:
        """Return what has `call`, `vjp` and `value_and_grad` for a graph that is being traced."""

    def forward_mode(self) -> Callable[..., tuple[Any, Any]] | None:
        """Return what makes an operator's `jvp`, if the library must do that itself."""

    def products(self, backend: ArrayBackend, hidden: Any, matrix: Any, real: np.dtype) -> Any:
        """Return the library's `Products` for these operands, if it has any."""

    def decide(self, condition: Any) -> bool | None:
        """Tell whether a test surely holds, or return None if it has none of our symbolic sizes."""

    def assume(self, condition: Any) -> None:
        """Have the traced graph assert a test of our symbolic sizes."""

    def operations(self) -> Mapping[str, Callable[..., Any]]:
        """Return the operations of a formula that need another form for our symbolic sizes."""
        return {}


_LIBRARIES: list[ArrayLibrary] = []


def register(*libraries: ArrayLibrary) -> None:
    _LIBRARIES.extend(libraries)


def imported() -> list[ArrayLibrary]:
    return [library for library in _LIBRARIES if _is_imported(library)]


def library_of(value: Any) -> ArrayLibrary | None:
    if type(value) is not np.ndarray:
        for library in _LIBRARIES:
            if _is_imported(library) and library.owns(value):
                return library
    return None


def _is_imported(library: ArrayLibrary) -> bool:
    return library.module in sys.modules and sys.modules[library.module] is not None
