"""JAX, with the value and gradient in one compiled function."""

import os
from typing import Any

from tvmops.bench.task import Call, Task
from tvmops.runtime.threads import usable_cores


def prepare(task: Task) -> Call:
    # JAX has no thread count. It sizes its pools by the affinity that it starts with.
    if task.threads < usable_cores() and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    import jax

    jax.config.update("jax_enable_x64", task.workload.dtype == "float64")
    form, options = task.form("jax"), task.options()
    name, others = task.operator._signature.inputs[0].name, jax.device_put(task.inputs())
    first = others.pop(name)

    def function(first: Any, others: dict[str, Any]) -> tuple[Any, ...]:
        def value_of(x: Any) -> Any:
            return form(jax, **{name: x}, **others, **options)

        if not task.workload.gradient:
            return (value_of(first),)
        value, pullback = jax.vjp(value_of, first)
        return value, *pullback(jax.numpy.ones_like(value))

    compiled = jax.jit(function)

    def run() -> tuple[Any, ...]:
        results = compiled(first, others)
        for result in results:  # jax.block_until_ready would add its walk of the tuple.
            result.block_until_ready()
        return results

    return Call(run)
