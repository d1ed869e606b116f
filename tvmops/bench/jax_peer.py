"""JAX, with the value and gradient in one compiled function."""

import os
from typing import Any

from tvmops.bench.task import Task, TimedCall, has_floats
from tvmops.runtime.threads import usable_cores


def prepare(task: Task) -> TimedCall:
    # JAX has no thread count. It sizes its pools by the affinity that it starts with.
    if task.threads < usable_cores() and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    import jax

    jax.config.update("jax_enable_x64", task.workload.dtype == "float64")
    form, wrt, arrays = task.form("jax", jax), task.wrt, jax.device_put(task.inputs())
    results = jax.tree.leaves(jax.eval_shape(form, arrays)) if wrt else []
    floats = [place for place, result in enumerate(results) if has_floats(result)]
    upstreams = [
        jax.device_put(task.upstream(result).astype(result.dtype, copy=False))
        if result.ndim
        else None
        for result in map(results.__getitem__, floats)
    ]

    def function(arrays: dict[str, Any], upstreams: list[Any]) -> tuple[Any, ...]:
        def values_of(*varied: Any) -> tuple[list[Any], list[Any]]:
            values = jax.tree.leaves(form(arrays | dict(zip(wrt, varied, strict=True))))
            return [values[place] for place in floats], values

        if not wrt:
            return tuple(values_of()[1])
        outputs, pullback, values = jax.vjp(values_of, *(arrays[n] for n in wrt), has_aux=True)
        pairs = zip(outputs, upstreams, strict=True)
        return *values, *pullback([jax.numpy.ones_like(v) if u is None else u for v, u in pairs])

    compiled = jax.jit(function)

    def run() -> tuple[Any, ...]:
        results = compiled(arrays, upstreams)
        for result in results:  # jax.block_until_ready would add its walk of the tuple.
            result.block_until_ready()
        return results

    return TimedCall(run)
