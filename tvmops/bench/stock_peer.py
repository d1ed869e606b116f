"""A loss's own declaration with no schedule: what `tvm.compile` alone makes of it.

That is one thread, with every stage in memory.
"""

import math
import sys
from typing import Any

import numpy as np

from tvmops.bench.task import Call, Task, parts_of
from tvmops.compiler.toolchain import import_tvm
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


def prepare(task: Task) -> Call:
    work, options, signature = task.workload, task.options(), task.operator._signature
    real = compute_type(work.dtype)
    if other := {work.dtype, *work.extra.values()} - {real, INDEX, None}:
        raise UnsupportedError(f"it does not convert {min(map(str, other))} to {real}")
    if options.get("axis", -1) not in (-1, len(work.shape) - 1):
        raise UnsupportedError("it needs the class axis last")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it.
    import_tvm()
    import tvm

    from tvmops.compiler.trace import trace

    inputs = task.inputs()
    variant = Variant(
        tuple((name, array.dtype.name) for name, array in inputs.items()),
        tuple(
            o.name for o in signature.options if o.default is None and options[o.name] is not None
        ),
        task.wrt,
    )
    traced = trace(signature, parts_of(task.operator), variant)
    row = tvm.te.reduce_axis((0, traced.result.shape[0]))
    total = tvm.te.compute((), lambda: tvm.te.sum(traced.result[row], row))
    tensors = {RESULT: traced.result, TOTAL: total}
    tensors |= {gradient_slot(name): tensor for name, tensor in traced.gradients.items()}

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
        arguments.append(tvm.runtime.tensor(arrays[slot].reshape(flat(arrays[slot].shape, tensor))))
    for slot, variable in traced.scalars.items():
        if slot in scalars:  # The others are sizes, which TVM reads from the arrays.
            parameters.append(variable)
            arguments.append(scalars[slot])
    parameters += [tensors[slot] for slot in shapes]
    kernel = _compile(tvm, parameters)
    outputs = [flat(shape, tensors[slot]) for slot, shape in shapes.items()]

    def run() -> tuple[Any, ...]:
        results = [tvm.runtime.empty(shape, real) for shape in outputs]
        kernel(*arguments, *results)
        return tuple(results)

    return Call(run, lambda tensor: tensor.numpy())


def _compile(tvm: Any, parameters: list[Any]) -> Any:
    level = runnable_levels()[0]
    target = tvm.target.Target({"kind": "llvm"} | ({"mcpu": level} if level in X86_LEVELS else {}))
    function = tvm.te.create_prim_func(parameters, index_dtype_override=INDEX)
    return tvm.compile(function, target)["main"]
