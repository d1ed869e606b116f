"""What a contender is asked to do, and the call that it makes ready."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.bench.gradients import wanted_gradients
from tvmops.check.samples import inputs_for
from tvmops.frontend.workload import Workload
from tvmops.runtime.bundle import load
from tvmops.runtime.differentiable import as_tuple
from tvmops.runtime.dtypes import item_size, numpy_type
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options

UPSTREAM_SEED = 1

Arrays = dict[str, Any]
Run = Callable[[], tuple[Any, ...]]
UpstreamFor = Callable[[Any], Any]  # From a result to its upstream, in the same library.


def parts_of(operator: Operator[...]) -> dict[str, Any]:
    """Return what is attached to a declaration. An operator known only by its bundle has none."""
    return getattr(operator, "_parts", {})


def has_floats(array: Any) -> bool:
    """Tell this of any library's array."""
    return "float" in str(array.dtype)


@dataclass(frozen=True)
class Task:
    """One workload of one operator. It is sent to each contender's process.

    `operator` is the declaration if there is one, and else the bundle's operator.
    """

    operator: Operator[...]
    workload: Workload
    threads: int
    bundle: Path | None = None
    shared_limit: int = 0  # The bytes of shared memory that a block of the GPU may have.

    @cached_property
    def wrt(self) -> tuple[str, ...]:
        return wanted_gradients(self.operator, self.workload)

    @property
    def leader(self) -> str:
        """The first float input, which the copy reads and memory is measured against."""
        return self.operator._signature.leader.name

    @property
    def axis(self) -> int:
        return self.options()["axis"] if self.operator._signature.has_axis else -1

    @property
    def row_on_chip(self) -> bool:
        classes = (self.workload.shape or (1,))[self.axis]
        return classes * item_size(self.workload.dtype) <= self.shared_limit

    def options(self) -> dict[str, Any]:
        """Return every option's value, with defaults filled in."""
        return check_options(self.operator._signature, self.workload.options)

    def inputs(self) -> Arrays:
        return inputs_for(self.operator, self.workload)

    def upstream(self, value: Any) -> np.ndarray:
        """Return the gradient that arrives at a result. Every process gets the same values.

        It is random unless the result is one number: a contender need not read an array of ones.
        """
        shape, rng = tuple(value.shape), np.random.default_rng(UPSTREAM_SEED)
        numbers = rng.standard_normal(shape, np.float32) if shape else 1
        return np.asarray(numbers, numpy_type(self.workload.dtype))

    def ours(self) -> Operator[...]:
        """Return the operator to time, from the bundle if there is one."""
        return getattr(load(self.bundle), self.operator.__name__) if self.bundle else self.operator

    def built_in(self) -> Operator[...]:
        """Return the built-in operator that computes the same from the same arguments."""
        return parts_of(self.operator)["built-in"]()

    def public_call(
        self, operator: Operator[...], inputs: Arrays, upstream_for: UpstreamFor
    ) -> Run:
        """Return the call of a tvmops operator as a user writes it, with no needless argument."""
        arguments, outs = {**inputs, **self.workload.options}, self.workload.outs
        if outs:
            arrays = tuple(name and inputs[name] for name in outs)
            arguments["out"] = arrays[0] if isinstance(self.workload.out, str) else arrays
        if not self.wrt:
            return lambda: as_tuple(operator(**arguments))
        if isinstance(value := operator(**arguments), tuple):
            arguments["upstream"] = tuple(upstream_for(v) if has_floats(v) else None for v in value)
        elif value.ndim:
            arguments["upstream"] = upstream_for(value)
        if self.wrt == operator._names[:1] and not isinstance(value, tuple):
            return lambda: operator.value_and_grad(**arguments)

        def run() -> tuple[Any, ...]:
            value, gradients = operator.value_and_grad(**arguments, wrt=self.wrt)
            return *as_tuple(value), *gradients

        return run

    def form(self, library: str, module: Any) -> Callable[[Arrays], Any]:
        """Return the operator as it is written in another library, as a function of the arrays."""
        form, specs = parts_of(self.operator)[library], self.operator._signature.inputs
        absent = [s.name for s in specs if s.optional and s.name not in self.workload.extra]
        fixed = dict.fromkeys(absent) | self.options()
        return lambda given: form(module, **given, **fixed)


@dataclass(frozen=True)
class TimedCall:
    """`run` is what is timed. It returns each result, and then each gradient that is wanted.

    `timer` takes a turn of some seconds and returns a call's time, where the host's clock cannot.
    `input_bytes` is the first float input's size, if the call's memory is to be measured.
    `reused_bytes` is the size of the inputs that take results.
    """

    run: Run
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    timer: Callable[[float], float] | None = None
    input_bytes: int = 0
    reused_bytes: int = 0
