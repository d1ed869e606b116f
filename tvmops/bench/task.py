"""What a contender is asked to do, and the call that it makes ready."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.check.samples import make_inputs
from tvmops.compiler.declaration import Declared, Workload
from tvmops.errors import UnsupportedError
from tvmops.runtime.bundle import load
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.options import check_options

SEED = 0


@dataclass(frozen=True)
class Task:
    """One workload of one operator. It is sent to each contender's process."""

    operator: Declared[...]
    workload: Workload
    threads: int
    bundle: Path | None = None
    shared_limit: int = 0  # The bytes of shared memory that a block of the GPU may have.

    @property
    def row_on_chip(self) -> bool:
        classes = self.workload.shape[self.options().get("axis", -1)]
        return classes * item_size(self.workload.dtype) <= self.shared_limit

    def options(self) -> dict[str, Any]:
        """Return every option's value, with defaults filled in."""
        return check_options(self.operator._signature, self.workload.options)

    def inputs(self) -> dict[str, Any]:
        """Return the arrays by name. Every process gets the same values."""
        work, rng = self.workload, np.random.default_rng(SEED)
        return make_inputs(
            self.operator, rng, work.shape, work.dtype, work.extra, self.options(), work.others
        )

    def ours(self, inputs: dict[str, Any]) -> Callable[[], tuple[Any, ...]]:
        """Return the public call on these inputs, from the bundle if there is one."""
        operator = self.operator
        if self.bundle:
            operator = getattr(load(self.bundle), operator.__name__)
        arguments = {**inputs, **self.workload.options}
        if self.workload.gradient:
            return lambda: operator.value_and_grad(**arguments)
        return lambda: (operator(**arguments),)

    def form(self, library: str) -> Callable[..., Any]:
        """Return the operator as it is written in another library."""
        if library not in self.operator._parts:
            raise UnsupportedError(f"the operator has no {library} form")
        return self.operator._parts[library]


@dataclass(frozen=True)
class Call:
    """`run` is what is timed. It returns the value, then the first input's gradient if wanted.

    `timer` takes a turn of some seconds and returns a call's time, where the host's clock cannot.
    """

    run: Callable[[], tuple[Any, ...]]
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    timer: Callable[[float], float] | None = None
