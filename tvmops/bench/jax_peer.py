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
    form, wrt, arrays = task.form("jax", jax), task.wrt, jax.device_put(task.inputs())
    upstream = None
    if wrt and (result := jax.eval_shape(form, arrays)).ndim:
        upstream = jax.device_put(task.upstream(result).astype(result.dtype, copy=False))

    def function(arrays: dict[str, Any], upstream: Any) -> tuple[Any, ...]:
        def value_of(*varied: Any) -> Any:
            return form(arrays | dict(zip(wrt, varied, strict=True)))

        if not wrt:
            return (value_of(),)
        value, pullback = jax.vjp(value_of, *(arrays[name] for name in wrt))
        return value, *pullback(jax.numpy.ones_like(value) if upstream is None else upstream)

    compiled = jax.jit(function)

    def run() -> tuple[Any, ...]:
        results = compiled(arrays, upstream)
        for result in results:  # jax.block_until_ready would add its walk of the tuple.
            result.block_until_ready()
        return results

    return Call(run)
