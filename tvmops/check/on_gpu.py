"""Lets the checks, which hold NumPy arrays, call an operator on a GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.runtime.arrays import HOST
from tvmops.runtime.cuda.backends import DeviceArray, reported
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.operator import Operator

_VECTOR_BYTES = 16


class OnGpu(Operator[...]):
    """An operator whose arrays are copied to a GPU, and whose results are copied back.

    The copies have the arrays' own strides and alignment, and overlap as they do.
    """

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
        copies = _copies(self._gpu, list(_arrays_in((*args, *kwargs.values()))))
        outs = {id(copies[id(out)]): out for out in _arrays_in(kwargs.get("out"))}

        def there(value: Any) -> Any:
            return (
                tuple(map(there, value)) if type(value) is tuple else copies.get(id(value), value)
            )

        def back(result: Any) -> Any:
            if isinstance(result, tuple):
                return tuple(map(back, result))
            if id(result) in outs:
                outs[id(result)][...] = result.download()
                return outs[id(result)]
            return result if callable(result) else result.download()

        return back(function(*map(there, args), **{k: there(v) for k, v in kwargs.items()}))


def _arrays_in(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    for item in value if type(value) is tuple else ():
        yield from _arrays_in(item)


def _copies(gpu: Gpu, arrays: Sequence[np.ndarray]) -> dict[int, DeviceArray]:
    """Return each array's copy by its identity. Those that lie among each other share a block."""
    geometries = {id(array): HOST.geometry(array) for array in arrays}
    blocks: list[list[int]] = []
    for low, high in sorted(geometry.bounds for geometry in geometries.values()):
        if blocks and low < blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], high)
        else:
            blocks.append([low, high])
    copies = {}
    for low, high in blocks:
        start = low - low % _VECTOR_BYTES
        block = DeviceArray(gpu, (high - start,), np.dtype(np.uint8))
        with reported(gpu):
            gpu.copy(block.address + low - start, low, high - low)
        for key, geometry in geometries.items():
            if low <= geometry.bounds[0] <= geometry.bounds[1] <= high:
                copies[key] = block.view(geometry.address - start, geometry)
    return copies
