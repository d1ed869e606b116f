"""Lets the checks, which hold NumPy arrays, call an operator on a GPU."""

from typing import Any

import numpy as np

from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.cuda.places import DeviceArray
from tvmops.runtime.operator import Operator


class OnGpu(Operator[...]):
    """An operator whose arrays are copied to a GPU, and whose results are copied back."""

    def __init__(self, operator: Operator[...], gpu: Gpu) -> None:
        super().__init__(operator._signature)
        self._operator, self._gpu = operator, gpu

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._operator, args, kwargs)

    def value_and_grad(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._operator.value_and_grad, args, kwargs)

    def vjp(self, /, *args: Any, **kwargs: Any) -> Any:
        value, pullback = self._through(self._operator.vjp, args, kwargs)
        return value, lambda *upstream: self._through(pullback, upstream, {})

    def _through(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def there(value: Any) -> Any:
            return DeviceArray.upload(self._gpu, value) if isinstance(value, np.ndarray) else value

        return _back(function(*map(there, args), **{k: there(v) for k, v in kwargs.items()}))


def _back(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_back, result))
    return result if callable(result) else result.download()
