"""Has XLA call a kernel on its own buffers, with no Python and no copy."""

import ctypes
import functools
import hashlib
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tvmops.artifacts import cache
from tvmops.codegen import toolchain
from tvmops.errors import UnsupportedError
from tvmops.runtime import threads
from tvmops.runtime.arrays import HOST, NOTHING
from tvmops.runtime.backend import Layout, Layouts
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.library import CpuKernel, argument_packer, open_library
from tvmops.runtime.operator import Operator
from tvmops.runtime.parameters import COMPUTES_RESIDUALS, residual_slot
from tvmops.runtime.plan import Plan
from tvmops.runtime.signature import UPSTREAM_REPEATS

TARGET, _SOURCE = "tvmops", Path(__file__).with_name("handler.c")
_plans: dict[int, Any] = {}  # A compiled function may call one at any time.


class _Plan(ctypes.Structure):
    _fields_ = (
        *(("key", c_int64), ("run", c_void_p), ("kernel", c_void_p), ("count", c_int64)),
        *(("arguments", c_char_p), ("buffers", c_char_p), ("fault", c_char_p), ("next", c_void_p)),
    )


@functools.cache
def _handler() -> ctypes.CDLL:
    def build(path: Path) -> None:
        toolchain.link(TARGET, [_SOURCE], path, f"-I{jax.ffi.include_dir()}")

    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    digest = hashlib.sha256(_SOURCE.read_bytes() + header.read_bytes()).hexdigest()
    library = cache.module("jax", f"{digest[:32]}.so", build, open_library)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.handler), platform="cpu")
    return library


def layouts_of(arrays: Arrays) -> Layouts:
    return tuple(None if x is None else (tuple(x.shape), x.dtype) for x in arrays)


def native_call(
    operator: Operator[...], options: Options, wrt: Positions, arrays: Arrays, upstreams: Arrays
) -> Arrays:
    """Return the results, or the gradients of `wrt`."""
    types = tuple(None if upstream is None else upstream.dtype for upstream in upstreams)
    plan = operator._plan(HOST, arrays, wrt, options, types)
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
    key = _added(operator.__name__, plan, words, {n: x.size * x.dtype.itemsize for n, x in buffers})
    found = jax.ffi.ffi_call(TARGET, shapes)(*read.values(), key=np.int64(key))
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


def _added(name: str, plan: Plan, words: Mapping[str, int], sizes: Mapping[str, int]) -> int:
    """Give the handler a plan, and return its key. `sizes` are its buffers' bytes, by slot."""
    handler, kernel = _handler(), plan.kernel
    assert isinstance(kernel, CpuKernel)
    count = c_int.in_dll(handler, "threads").value = threads.get_num_threads()
    c_void_p.in_dll(handler, "parallel").value = threads.openmp() if count > 1 else None
    names, pack = (
        [p.name for p in plan.variant.parameters],
        argument_packer(plan.variant, plan.scalars),
    )
    places = np.array([(names.index(n), size) for n, size in sizes.items()], np.int64)
    text = kernel.identity.encode() + pack(words) + places.tobytes()
    key = int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)
    fault = f"{name}: a label, index or probability is out of range. NumPy arrays tell which."
    arguments = pack({**words, **dict.fromkeys(sizes, NOTHING)})
    entries = ctypes.cast(kernel._run, c_void_p), kernel._entry
    own = _Plan(key, *entries, len(names), arguments, places.tobytes(), fault.encode())
    if _plans.setdefault(key, own) is own:
        handler.add_plan(ctypes.byref(own))
    return key
