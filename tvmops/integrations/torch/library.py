"""PyTorch as the runtime sees it.

Each method imports its module by a statement, which Dynamo can follow when the first call that
meets a tensor is one that it traces.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.libraries import ArrayLibrary


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


class PyTorch(ArrayLibrary):
    module = "torch"

    def owns(self, value: Any) -> bool:
        if is_tensor(value):
            return True
        return "torch.fx" in sys.modules and isinstance(value, sys.modules["torch.fx"].Proxy)

    def backend(self, operator: str, array: Any) -> ArrayBackend:
        import tvmops.integrations.torch.backends as backends

        return backends.backend_of(operator, array)

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import tvmops.integrations.torch.autograd as autograd

        return autograd.call(operator, args, kwargs)

    def tracer(self, values: Sequence[Any]) -> Any:
        from tvmops.integrations.torch import graphs, tracers

        return graphs if tracers.is_watched() or graphs.has_wrapper(values) else None

    def products(self, backend: ArrayBackend, hidden: Any, matrix: Any, real: np.dtype) -> Any:
        from tvmops.integrations.torch import products

        return products.products_for(backend, hidden, matrix, real)

    def decide(self, condition: Any) -> bool | None:
        from tvmops.integrations.torch import sizes

        return sizes.decide(condition)

    def assume(self, condition: Any) -> None:
        sys.modules["torch"]._check(condition)

    def operations(self) -> Mapping[str, Callable[..., Any]]:
        from tvmops.integrations.torch import sizes

        return sizes.OPERATIONS
