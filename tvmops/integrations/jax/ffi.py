"""Has XLA call a kernel on its own buffers, with no Python and no copy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tvmops.errors import UnsupportedError
from tvmops.integrations.jax import handler
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import Layout, Layouts
from tvmops.runtime.cuda.backends import PlainBackend
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.operator import Operator
from tvmops.runtime.parameters import COMPUTES_RESIDUALS, residual_slot
from tvmops.runtime.signature import UPSTREAM_REPEATS


def layouts_of(arrays: Arrays) -> Layouts:
    return tuple(None if x is None else (tuple(x.shape), x.dtype) for x in arrays)


def native_call(
    operator: Operator[...],
    options: Options,
    wrt: Positions,
    arrays: Arrays,
    upstreams: Arrays,
    gpus: Sequence[Gpu] = (),
) -> Arrays:
    """Return the results, or the gradients of `wrt`. It runs on any of the `gpus`, or the CPU."""
    types = tuple(None if upstream is None else upstream.dtype for upstream in upstreams)
    backends: dict[int, Any] = {gpu.ordinal: PlainBackend(gpu) for gpu in gpus} or {0: HOST}
    plans = {n: operator._plan(own, arrays, wrt, options, types) for n, own in backends.items()}
    plan = next(iter(plans.values()))
    read, words = {}, plan.blank.copy()
    for array, how in zip(arrays, plan.inputs, strict=True):
        if how.dtype is not None:
            read[how.name] = _as_type(array, how.dtype)
        elif how.stand_in:
            read[how.name] = jnp.full(*how.stand_in)
    for upstream, result in zip(upstreams, plan.results, strict=False):
        (slot, step, given), dtype = result.upstream_slots, result.upstream_dtype
        varies = upstream is not None and upstream.ndim > 0
        one = 0 if upstream is None else upstream
        read[slot] = upstream.astype(dtype) if varies else jnp.full(UPSTREAM_REPEATS, one, dtype)
        words[step], words[given] = int(varies), int(upstream is not None)
    written: dict[str, Layout] = {r.slot: (r.shape, r.dtype) for r in plan.results}
    if wrt:
        written = {plan.inputs[n].gradient_slot: (arrays[n].shape, arrays[n].dtype) for n in wrt}
    wanted = list(written.values())
    written |= {residual_slot(n): layout for n, layout in enumerate(plan.residuals)}
    words[COMPUTES_RESIDUALS] = 1
    shapes = [_room_for(operator.__name__, *layout) for layout in written.values()]
    buffers = zip((*read, *written), (*read.values(), *shapes), strict=True)
    sizes = {slot: x.size * x.dtype.itemsize for slot, x in buffers}
    key, workspace = handler.add(operator.__name__, plans, words, sizes)
    shapes += [] if workspace is None else [jax.ShapeDtypeStruct((workspace,), np.uint8)]
    found = jax.ffi.ffi_call(handler.TARGET, shapes)(*read.values(), key=np.int64(key))
    return [x if x.ndim == len(s) else x[..., 0] for x, (s, _) in zip(found, wanted, strict=False)]


def _as_type(array: Any, dtype: np.dtype) -> Any:
    """Unless JAX has 64 bits enabled, an int64 is two words, with the low one first."""
    if array.dtype == np.uint64:  # A large value must not wrap into ignore_index.
        array = jnp.minimum(array, np.uint64(2**63 - 1))
    if jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return array.astype(dtype)
    return jnp.stack([array.astype(np.int32), -(array < 0).astype(np.int32)], -1)


def _room_for(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if (own := jax.dtypes.canonicalize_dtype(dtype)) == dtype:
        return jax.ShapeDtypeStruct(shape, dtype)
    if dtype.kind == "f":
        raise UnsupportedError(f"{name}: a result is {dtype}, which needs jax_enable_x64.")
    return jax.ShapeDtypeStruct((*shape, 2), own)
