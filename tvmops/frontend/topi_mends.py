"""Makes those functions of TVM's operator library work in a body that would not as they are."""

import functools
import inspect
import math
from typing import Any

import tvm
from tvm import te, tirx, topi

from tvmops.frontend.constants import intercept
from tvmops.frontend.extensions import recurrence
from tvmops.frontend.recording import RETYPED, Recording


def _in_float32(trace: Recording, plain: Any, *args: Any) -> Any:
    """The norms refuse float64. A kernel computes in its own type, whatever TE takes it for."""

    def retyped(tensor: Any, dtype: str) -> Any:
        return te.compute(
            tensor.shape, lambda *at: tirx.Cast(dtype, tensor(*at)), tensor.op.name, RETYPED
        )

    given = (retyped(x, "float32") if isinstance(x, te.Tensor) else x for x in args)
    return retyped(plain(*given), trace.real)


def _compute(trace: Recording, plain: Any, *args: Any, **kwargs: Any) -> Any:
    """`batch_matmul` gives a batch of run-time size a variable that nothing defines."""
    tensor = plain(*args, **kwargs)
    if kwargs.get("tag") == "batch_matmul":
        batches = (source.shape[0] for source in tensor.op.input_tensors)
        sizes = [size for size in batches if getattr(size, "value", 0) != 1]
        if sizes and tvm.ir.is_prim_var(own := tensor.shape[0]) and not own.same_as(sizes[0]):
            trace.sizes.append((own, sizes[0]))
            trace.requirements.append((sizes[0] == sizes[-1], "batch_matmul needs equal batches"))
    return tensor


def _scanop(trace: Recording, plain: Any, *args: Any, **kwargs: Any) -> Any:
    """`cumsum` and `cumprod` are loops in TVM's low-level IR."""
    call = inspect.signature(plain).bind(*args, **kwargs)
    call.apply_defaults()
    data, combine, start, _, axis, dtype, exclusive = call.arguments.values()
    if axis is None:
        data, axis = topi.reshape(data, (math.prod(data.shape),)), 0
    data = topi.cast(data, dtype) if dtype else data
    found = recurrence(
        data.shape, lambda old, *at: combine(old, data(*at)), init=start, axis=int(axis)
    )

    def before(*at: Any) -> Any:
        earlier = (i - 1 if place == int(axis) % len(at) else i for place, i in enumerate(at))
        return te.if_then_else(at[int(axis)] > 0, found(*earlier), start)

    return te.compute(data.shape, before) if exclusive else found


def _of_fixed_sizes(place: int, axes: slice, trace: Recording, plain: Any, *args: Any) -> Any:
    """These take a run-time size for -1, and go on to a wrong result."""
    if not all(isinstance(size, tirx.IntImm) for size in list(args[place].shape)[axes]):
        raise ValueError("a size is not constant")  # mistakes.py says what to write.
    return plain(*args)


def _squeeze(trace: Recording, plain: Any, tensor: Any, axes: Any) -> Any:
    """Of an axis of run-time size, it would keep the first element."""
    for axis in [axes] if isinstance(axes, int) else axes or ():
        trace.requirements.append((tensor.shape[int(axis)] == 1, "squeeze needs an axis of size 1"))
    return plain(tensor, axes)


_ALL = slice(None)
for _module, _name, _place, _axes in (
    (topi.cpp, "unravel_index", 1, _ALL),
    (topi.cpp, "sparse_to_dense", 0, _ALL),
    (topi.cpp, "gather_nd", 1, slice(1)),
    (topi.cpp.nn, "space_to_batch_nd", 0, _ALL),
    (topi.cpp.nn, "batch_to_space_nd", 0, _ALL),
):
    intercept(_module, _name, functools.partial(_of_fixed_sizes, _place, _axes))
# Its C++ side reads a name that Python does not pass, and ends the process.
intercept(topi.cpp.nn, "batch_to_space_nd", lambda trace, plain, *args: plain(*args, "spaces"))
intercept(topi.cpp, "squeeze", _squeeze)
for _name in "layer_norm", "group_norm", "instance_norm":
    intercept(topi.cpp.nn, _name, _in_float32)
intercept(te, "compute", _compute)
intercept(topi.scan, "scanop", _scanop)
