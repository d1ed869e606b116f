"""Small things done with the TE tensors that a declaration's functions return."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tvm
from tvm import te

from tvmops.errors import UnsupportedError
from tvmops.frontend.recording import HandWritten, Recording


def is_expression(value: Any) -> bool:
    return isinstance(value, te.TensorSlice | tvm.tirx.expr.ExprOp) or tvm.ir.is_prim_expr(value)


def kind_of(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def as_tensor(value: Any, subject: str, verb: str = "must return one") -> Any:
    if isinstance(value, te.Tensor):
        return value
    if is_expression(value):
        return te.compute((), lambda: value, "result")
    raise UnsupportedError(f"{subject} {kind_of(value)}, but {verb} tensor, made by te.compute.")


def as_results(returned: Any) -> tuple[Any, ...]:
    """Return what a body gave as its tensors."""
    if isinstance(returned, tuple):
        if not returned:
            raise UnsupportedError("the body returned an empty tuple, but needs a result.")
        return tuple(
            as_tensor(each, "the body's tuple holds", "each result must be a") for each in returned
        )
    return (as_tensor(returned, "the body returned", "must return a tuple, or one"),)


def copied(tensor: Any, tag: str = "") -> Any:
    return te.compute(tensor.shape, lambda *point: tensor(*point), tensor.op.name, tag)


def with_gradient(
    recording: Recording,
    function: Any,
    returned: Any,
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    inputs: Mapping[str, Any],
    wanted: Collection[str],
) -> HandWritten:
    """Record that `function` gives the gradients of what a body returned, for `wanted` inputs."""
    outputs = tuple(copied(result, result.op.tag) for result in as_results(returned))
    call = HandWritten(tuple(inputs[name] for name in wanted), outputs)
    if recording.differentiates:
        upstreams = tuple(te.placeholder(o.shape, recording.real, "upstream") for o in outputs)
        upstream = upstreams if isinstance(returned, tuple) else upstreams[0]
        written = function(upstream, *arguments[0], **arguments[1])
        gradients = tuple(_gradient(written, name) for name in wanted)
        call = HandWritten(call.inputs, outputs, upstreams, gradients)
    recording.hand_written.append(call)
    return call


def _gradient(written: Any, name: str) -> Any:
    """Return a stage of its own, or else the error for asking for it."""
    if not isinstance(written, Mapping):
        raise UnsupportedError(
            f"the gradient function returned {kind_of(written)}, but must return a dict from each "
            "input's name to its gradient."
        )
    if written.get(name) is None:
        return (
            f"the gradient function gives no gradient for {name}. Add it to the dict that the "
            "function returns, or leave it out of wrt."
        )
    tensor = as_tensor(written[name], f"for {name}, the gradient function returned")
    return te.compute(tensor.shape, lambda *point: tensor(*point), f"d_{name}")
