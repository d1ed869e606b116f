"""A compiled candidate as an operator that can be called, checked, and launched again."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.check.agreement import named_results
from tvmops.runtime.arrays import address
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.cuda.backends import DeviceArray
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.cuda.kernel import CudaKernel
from tvmops.runtime.differentiable import Arrays
from tvmops.runtime.library import CpuKernel, Kernel, Run, open_library
from tvmops.runtime.operator import Operator
from tvmops.runtime.plan import Plan, ResultPlan
from tvmops.runtime.signature import Signature
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant
from tvmops.tune.trials import Compiled

# In every floating-point type these bytes are a huge finite number. NaN would pass for a result
# wherever the right one is NaN.
_UNWRITTEN = 0x7B


@dataclass(frozen=True)
class RecordedRun:
    """A kernel's run and its arguments, with the arrays that their addresses point into."""

    run: Run
    words: Mapping[str, int]
    arrays: object


class Loaded(Operator[...]):
    """An operator with a single kernel."""

    def __init__(self, signature: Signature, compiled: Compiled, gpu: Gpu | None) -> None:
        super().__init__(signature)
        self._variant, self._wrt = compiled.variant, compiled.variant.gradients
        self._only = _load(compiled, gpu)
        self._launches: list[RecordedRun] | None = None

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        return self._only

    def results(self, arguments: Mapping[str, Any]) -> tuple[ResultPlan, ...]:
        options = dict(arguments)
        backend, arrays = self._bind((), options)
        return self._plan(backend, arrays, (), options).results

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Make the call that a user would."""
        return self.value_and_grad(wrt=self._wrt, **arguments) if self._wrt else self(**arguments)

    def observe(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], RecordedRun]:
        """Call with outputs that hold no earlier answer. Return them by name, and the launch."""
        launches: list[RecordedRun] = []
        self._launches = launches
        try:
            results = self.call(arguments)
        finally:
            self._launches = None
        value, gradients = results if self._wrt else (results, ())
        return named_results(self._variant, value, gradients), launches[0]

    def _launch(
        self,
        backend: ArrayBackend,
        plan: Plan,
        arrays: Arrays,
        read: Arrays,
        run: Run,
        words: dict[str, int],
        results: Sequence[Any],
        gradients: dict[int, Any],
    ) -> None:
        if self._launches is not None:  # The launch below completes `words`.
            self._launches.append(RecordedRun(run, words, (read, [*results], gradients)))
            for output in (*results, *gradients.values()):
                _spoil(output)
        super()._launch(backend, plan, arrays, read, run, words, results, gradients)


def _load(compiled: Compiled, gpu: Gpu | None) -> Kernel:
    if gpu:
        return CudaKernel(compiled.module, compiled.symbol, compiled.variant, gpu)
    with tempfile.NamedTemporaryFile(prefix="tvmops-", suffix=".so") as file:
        file.write(compiled.module)
        file.flush()
        return CpuKernel(open_library(Path(file.name)), compiled.symbol, compiled.variant)


def _spoil(output: Any) -> None:
    if isinstance(output, DeviceArray):
        filler = np.full(output.nbytes, _UNWRITTEN, np.uint8)
        output.gpu.copy(output.address, address(filler), output.nbytes)
    else:
        output.reshape(-1).view(np.uint8).fill(_UNWRITTEN)
