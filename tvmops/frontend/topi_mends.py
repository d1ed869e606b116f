"""Makes those functions of TVM's operator library work in a body that would not as they are."""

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


for _name in "layer_norm", "group_norm", "instance_norm":
    intercept(topi.cpp.nn, _name, _in_float32)
intercept(te, "compute", _compute)
intercept(topi.scan, "scanop", _scanop)
