"""Puts a call into the graph that `torch.compile`, or another of PyTorch's tracers, is recording.

Dynamo traces all of this file but the functions marked as constant, which it runs once. So the
rest works on plain data, and never looks inside an operator.
"""

from collections.abc import Sequence
from dataclasses import astuple
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tvmops.errors import UnsupportedError
from tvmops.integrations.torch.backends import is_dtensor, is_wrapper
from tvmops.integrations.torch.custom_ops import custom_ops, nothing, unlisted
from tvmops.integrations.torch.numbers import as_tensor, guard_signs, op_options
from tvmops.integrations.torch.outs import copy_into, refuse_recorded
from tvmops.runtime.differentiable import BY_IDENTITY
from tvmops.runtime.options import check_names
from tvmops.runtime.upstreams import check_count

Args = tuple[Any, ...]
# An operator, or `transform` with its function.
Subject = Any
_GUARDS_FUNCTIONS = torch.__version__ >= (2, 13)  # 2.8 does not, and those between are untried.
_UNFIT = (
    "transform: a graph cannot hold this function. With PyTorch 2.13 or later, use a plain one "
    "and pass what it captures as arrays, as in transform(lambda a, k: a * k, x, self.k)."
)
NO_DTENSOR = (
    "an argument is a DTensor, which only a plain call of tvmops.linear_cross_entropy or "
    "tvmops.linear_log_probs takes. Pass its to_local() or full_tensor()."
)


def has_wrapper(values: Sequence[Any]) -> bool:
    """Tell whether a tensor has no data of its own, so that only the dispatcher can handle it."""
    return any(isinstance(v, torch.Tensor) and (v.is_meta or is_wrapper(v)) for v in values)


def call(subject: Subject, args: Args, kwargs: dict[str, Any]) -> Any:
    if not _fits_a_graph(subject):
        return torch.compiler.disable(subject[0].__call__)(subject[1], *args, **kwargs)
    out, kwargs = kwargs.get("out"), {name: v for name, v in kwargs.items() if name != "out"}
    title, name, _, narrowed, fused, arrays, options = _arguments(subject, args, kwargs, 0)
    arrays = autocast(arrays, narrowed)
    if out is not None:
        refuse_recorded(title, arrays, out)
    wrt = [i for i, array in enumerate(arrays) if array is not None and array.requires_grad]
    if fused and wrt and torch.is_grad_enabled() and kwargs.get("reduction") != "none":
        return getattr(torch.ops.tvmops, f"{name}_early")(wrt, *arrays, *options)[0]
    value = unlisted(getattr(torch.ops.tvmops, name)(*arrays, *options))
    return value if out is None else copy_into(title, out, value)


def vjp(subject: Subject, args: Args, kwargs: dict[str, Any], wrt: Any) -> tuple[Any, Any]:
    if not _fits_a_graph(subject):
        return torch.compiler.disable(subject[0].vjp)(subject[1], *args, wrt=wrt)
    title, name, positions, _, _, arrays, options = _arguments(subject, args, kwargs, wrt)
    arrays = [None if array is None else array.detach() for array in arrays]
    found = getattr(torch.ops.tvmops, name)(*arrays, *options)
    value = unlisted(found)

    def tensor(upstream: Any, result: Any) -> Any:
        return as_tensor(title, "upstream", upstream, "float", result).detach()

    def pullback(upstream: Any = None) -> Any:
        if isinstance(value, tuple):
            upstream = (1.0,) * len(value) if upstream is None else upstream
            check_count(title, "upstream", upstream, len(value), "None for 0")
            pairs = zip((*upstream, None), found, strict=True)
            given = [nothing(result) if u is None else tensor(u, result) for u, result in pairs]
        else:
            one = tensor(1.0 if upstream is None else upstream, value)
            given = [one] if isinstance(found, (list, tuple)) else one
        gradients_op = getattr(torch.ops.tvmops, f"{name}_gradients")
        gradients = gradients_op(list(positions), given, *arrays, *options)
        return tuple(gradients) if isinstance(wrt, (tuple, list)) else gradients[0]

    return value, pullback


def value_and_grad(
    subject: Subject, args: Args, kwargs: dict[str, Any], wrt: Any, upstream: Any, out: Any
) -> tuple[Any, Any]:
    if out is not None:
        raise UnsupportedError(
            "value_and_grad: out is given, but a traced graph plans its own memory. Leave it out."
        )
    value, pullback = vjp(subject, args, kwargs, wrt)
    return value, pullback(upstream)


def autocast(arrays: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    """Narrow a product's inputs as autocast would. On the CPU they would only be widened again."""
    if not (positions and arrays[0].is_cuda and torch.is_autocast_enabled("cuda")):
        return arrays
    narrow, types = torch.get_autocast_dtype("cuda"), (torch.float32, torch.float16, torch.bfloat16)
    return [
        a.to(narrow) if i in positions and a.dtype in types else a for i, a in enumerate(arrays)
    ]


def _arguments(subject: Subject, args: Args, kwargs: dict[str, Any], wrt: Any) -> tuple[Any, ...]:
    owner, fn = subject if isinstance(subject, tuple) else (subject, None)
    title, *facts, inputs, options = _describe(id(owner), fn, len(args), tuple(kwargs), wrt)
    given = (*args, *kwargs.values())
    if any(map(is_dtensor, given)):
        raise UnsupportedError(f"{title}: {NO_DTENSOR}")
    first = given[inputs[0][0]]
    if inputs[0][2] == "any":
        floats = [v for v in given if isinstance(v, torch.Tensor) and v.is_floating_point()]
        first = floats[0] if floats else first
    arrays = [
        None if at is None else as_tensor(title, name, given[at], kind, first)
        for at, name, kind in inputs
    ]
    return title, *facts, arrays, op_options(title, options, kwargs)


def _describe(
    identity: int, fn: Any, count: int, keywords: tuple[str, ...], wrt: Any
) -> tuple[Any, ...]:
    """Register the operator's ops, and say where in the call each of their arguments is."""
    owner = BY_IDENTITY[identity]
    operator = owner if fn is None else owner._operator(fn, count)
    signature, ops = operator._signature, custom_ops(operator)
    places = {name: count + i for i, name in enumerate(keywords)}
    inputs = operator._inputs(tuple(range(count)), places)
    check_names(signature, places)
    return (
        signature.name,
        ops.name,
        operator._positions(wrt),
        operator._autocast(),
        ops.is_fused,
        tuple((at, s.name, s.kind) for at, s in zip(inputs, signature.inputs, strict=True)),
        tuple(map(astuple, signature.options)),
    )


def _fits_a_graph(subject: Subject) -> bool:
    """Tell whether Dynamo would notice if `transform`'s function were replaced by another."""
    if not (isinstance(subject, tuple) and is_dynamo_compiling()):
        return True
    from torch._dynamo.comptime import comptime

    fn = subject[1]
    if _GUARDS_FUNCTIONS and type(fn) is FunctionType:
        comptime(_break_unless_constant)
        # Dynamo takes two closures of one code for the same, unless it sees their identity used.
        if _is_guarded(fn, id(fn)):
            guard_signs(fn)
            return True
    torch._dynamo.graph_break(msg=_UNFIT)
    return False


def _break_unless_constant(context: Any) -> None:
    if not context.get_local("fn").is_python_constant():
        context.graph_break(_UNFIT)


def _is_guarded(fn: FunctionType, identity: int) -> bool:
    """A function that is made inside compiled code has no true identity there."""
    return id(fn) == identity or all(_is_plain(v) or _is_bare(v) for v in _captured(fn))


def _captured(fn: FunctionType) -> Args:
    return *(cell.cell_contents for cell in fn.__closure__ or ()), *(fn.__defaults__ or ())


def _is_bare(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return all(inner is value or _is_bare(inner) for inner in _captured(value))
    return isinstance(value, ModuleType)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


# As torch.compiler.assume_constant_result does, which would spend seconds importing Dynamo.
for _constant in _describe, _is_guarded:
    _constant._dynamo_marked_constant = True  # type: ignore[union-attr]
