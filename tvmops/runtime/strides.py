"""Describes a strided input by a kernel's layout parameters, so that it need not be copied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvmops.runtime.backend import Geometry, Shape
from tvmops.runtime.parameters import MOST_RUNS, layout_parameters
from tvmops.runtime.shapes import Sizes
from tvmops.runtime.signature import Input

Run = tuple[int, int]  # A count of evenly spaced elements, and their spacing.


@dataclass(frozen=True)
class Strides:
    """An input's real axes in one kind of call.

    `outer` has those behind each declared axis but the last, and `dense` the rest.
    """

    spec: Input
    outer: tuple[Shape, ...]
    dense: Shape
    are_read: bool = True  # A kernel for hard labels has soft ones' parameters, and ignores them.

    @staticmethod
    def of(spec: Input, sizes: Sizes, dtype: str, axis: int | None) -> "Strides":
        """`axis` is where the classes are, if the caller says."""
        real = [sizes.axes[name] for name in spec.axes]
        if spec.axes_for(dtype) != spec.axes:
            return Strides(spec, tuple(real[:-1]), (1,), are_read=False)
        if axis is None:
            return Strides(spec, tuple(real[:-1]), real[-1])
        rows, classes = real
        before = axis % (len(rows) + 1)
        return Strides(spec, (rows[:before],), classes + rows[before:])

    def when_dense(self) -> dict[str, int]:
        shape = [size for real in (*self.outer, self.dense) for size in real]
        values = self._values(shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])
        assert values is not None
        return values

    def describe(self, geometry: Geometry, dtype: np.dtype) -> dict[str, int] | None:
        """Return the layout parameters' values, or None if the array needs a dense copy."""
        size, shape = dtype.itemsize, [n for real in (*self.outer, self.dense) for n in real]
        whole = not any(step % size for step in (geometry.address, *(s for _, s in geometry.steps)))
        fits = geometry.dtype == dtype and list(geometry.shape) == shape
        if geometry.lazy or not (self.are_read and whole and fits):
            return None
        return self._values(shape, [stride // size for stride in geometry.strides])

    def _values(self, shape: Sequence[int], strides: Sequence[int]) -> dict[str, int] | None:
        runs, start = [], 0
        for real in (*self.outer, self.dense):
            end = start + len(real)
            # An axis of one element gets its dense stride, which never spoils a vector's alignment.
            unit = [(max(math.prod(real), 1), math.prod(shape[end:]))]
            runs.append((all(shape) and _merged(real, strides[start:end])) or unit)
            start = end
        if [step for _, step in runs.pop()] != [1] or any(len(own) > MOST_RUNS for own in runs):
            return None
        # Only one axis has a star, so only one may have several runs.
        starred = [own for own, a in zip(runs, self.spec.axes, strict=False) if a.startswith("*")]
        values = {}
        for parameter in layout_parameters(self.spec):
            number = parameter.number
            if parameter.role == "stride":
                values[parameter.name] = runs[number][0][1]
            elif parameter.role == "run":
                values[parameter.name] = math.prod(n for n, _ in starred[0][: number + 1])
            else:
                values[parameter.name] = _jump(*starred[0][number : number + 2])
        return values


def _merged(sizes: Shape, strides: Sequence[int]) -> list[Run]:
    """Return the fewest runs that these axes lie in, from the innermost."""
    runs: list[Run] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size > 1:
            runs.append((size, stride))
    return runs


def _jump(inner: Run | None = None, outer: Run | None = None) -> int:
    return outer[1] - inner[0] * inner[1] if inner and outer else 0
