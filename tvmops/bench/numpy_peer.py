"""NumPy, whose products are those of its BLAS. It has no gradients."""

import numpy as np

from tvmops.bench.task import Task, TimedCall
from tvmops.errors import UnsupportedError
from tvmops.runtime.differentiable import as_tuple


def prepare(task: Task) -> TimedCall:
    if task.wrt or task.workload.outs:
        raise UnsupportedError("it is timed only on a plain call")
    if task.workload.dtype not in ("float32", "float64"):
        raise UnsupportedError(f"its BLAS has no {task.workload.dtype}")
    form, arrays = task.form("numpy", np), task.inputs()
    return TimedCall(lambda: as_tuple(form(arrays)))
