"""JAX as the runtime sees it. Nothing here imports it before a call meets one of its arrays."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.libraries import ArrayLibrary


class Jax(ArrayLibrary):
    module = "jax"

    def owns(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules["jax"], "Array", ()))

    def backend(self, operator: str, array: Any) -> ArrayBackend:
        return HOST  # Beside a NumPy array, or with `out`, it is read as one.

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.tracer(args).call(operator, args, kwargs)

    def tracer(self, values: Sequence[Any]) -> Any:
        from tvmops.integrations.jax import calls

        return calls

    def forward_mode(self) -> Callable[..., tuple[Any, Any]]:
        return self.tracer(()).jvp
