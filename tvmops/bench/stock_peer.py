"""A loss's own declaration with no schedule: what `tvm.compile` alone makes of it.

That is one thread, with every stage in memory.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.bench.task import Task, TimedCall, parts_of
from tvmops.codegen.toolchain import import_tvm
from tvmops.errors import UnsupportedError
from tvmops.runtime.dtypes import INDEX, compute_type
from tvmops.runtime.processor import X86_LEVELS, runnable_levels
from tvmops.runtime.signature import (
    REDUCTIONS,
    RESULT,
    TOTAL,
    UPSTREAM,
    gradient_slot,
)
from tvmops.runtime.variant import Variant


@dataclass(frozen=True)
class Unscheduled:
    """TVM's function for a task. It takes the arguments, and then a result of each shape."""

    function: Any
    arguments: list[Any]  # NumPy arrays, and then the options' values.
    shapes: list[tuple[int, ...]]


def prepare(task: Task) -> TimedCall:
    plain, real = unscheduled(task), compute_type(task.workload.dtype)
    import tvm

    kernel = tvm.compile(plain.function, tvm.target.Target(target()))["main"]
    arguments = [tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in plain.arguments]

    def run() -> tuple[Any, ...]:
        results = [tvm.runtime.empty(shape, real) for shape in plain.shapes]
        kernel(*arguments, *results)
        return tuple(results)

    return TimedCall(run, lambda tensor: tensor.numpy())


def target() -> dict[str, Any]:
    """Return this processor's level, as TVM describes a target."""
    level = runnable_levels()[0]
    return {"kind": "llvm"} | ({"mcpu": level} if level in X86_LEVELS else {})


def unscheduled(task: Task) -> Unscheduled:
    work, options, signature = task.workload, task.options(), task.operator._signature
    real = compute_type(work.dtype)
    if other := {work.dtype, *work.extra.values()} - {real, INDEX, None}:
        raise UnsupportedError(f"it does not convert {min(map(str, other))} to {real}")
    if options.get("axis", -1) not in (-1, len(work.shape) - 1):
        raise UnsupportedError("it needs the class axis last")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it.
    import_tvm()
    import tvm

    from tvmops.frontend.trace import trace

    inputs = task.inputs()
    variant = Variant(
        tuple((name, array.dtype.name) for name, array in inputs.items()),
        tuple(
            o.name for o in signature.options if o.default is None and options[o.name] is not None
        ),
        task.wrt,
    )
    traced = trace(signature, parts_of(task.operator), variant)
    (result,), written = traced.results, traced.recording.hand_written
    row = tvm.te.reduce_axis((0, result.shape[0]))
    tensors = {RESULT: result, TOTAL: tvm.te.compute((), lambda: tvm.te.sum(result[row], row))}
    for call in written:
        tensors |= zip(map(gradient_slot, variant.gradients), call.gradients, strict=True)
        traced.inputs[UPSTREAM] = call.upstreams[0]

    rows = math.prod(work.shape[:-1])
    reduced = options["reduction"] != "none"
    upstream = np.ones(rows, real) if reduced else task.upstream(np.empty(work.shape[:-1]))
    arrays = inputs | {UPSTREAM: upstream}
    scalars = options | {"reduction": REDUCTIONS.index(options["reduction"])}
    shapes: dict[str, tuple[int, ...]] = {TOTAL: ()} if reduced else {RESULT: work.shape[:-1]}
    shapes |= {gradient_slot(name): inputs[name].shape for name in variant.gradients}

    def flat(shape: tuple[int, ...], tensor: Any) -> tuple[int, ...]:
        """The declaration sees all the row axes as one."""
        return (rows, shape[-1]) if tensor.ndim == 2 else (math.prod(shape),)[: tensor.ndim]

    parameters, arguments = [], []
    for slot, tensor in traced.inputs.items():
        parameters.append(tensor)
        arguments.append(arrays[slot].reshape(flat(arrays[slot].shape, tensor)))
    for slot, variable in traced.scalars.items():
        if slot in scalars:  # The others are sizes, which TVM reads from the arrays.
            parameters.append(variable)
            arguments.append(scalars[slot])
    parameters += [tensors[slot] for slot in shapes]
    function = tvm.te.create_prim_func(parameters, index_dtype_override=INDEX)
    outputs = [flat(shape, tensors[slot]) for slot, shape in shapes.items()]
    return Unscheduled(function, arguments, outputs)
