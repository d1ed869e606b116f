"""Turns a traced call's options and plain numbers into the arguments of its op.

Dynamo traces this file too: see `graphs.py`.
"""

import json
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arrays import check_unmasked
from tvmops.runtime.options import checked
from tvmops.runtime.signature import Option

Fields = tuple[Any, ...]  # Those of an `Option`, as the plain data that Dynamo can hold.
_STATIC = list(Option.__dataclass_fields__).index("static")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def op_options(operator: str, options: tuple[Fields, ...], given: dict[str, Any]) -> list[Any]:
    """Return each option, and then for each float one, a tensor if its value may change.

    A graph holds a float argument as a constant, so each new value would compile another.
    """
    values: list[Any] = []
    changing = []
    for fields in options:
        name, kind, default = fields[:3]
        if fields[_STATIC]:
            values.append(_as_text(operator, fields, _constant(given.get(name, default))))
            continue
        value = _option(operator, fields, given[name]) if name in given else default
        is_tensor = isinstance(value, torch.Tensor)
        values.append(0.0 if is_tensor else value)
        if kind == "float":
            changing.append(value if is_tensor else None)
    return [*values, *changing]


def numbers_in(options: dict[str, Any]) -> dict[str, Any]:
    """As in PyTorch's functions, a tensor may give an option."""
    tensors = {name: v for name, v in options.items() if isinstance(v, torch.Tensor)}
    return {name: v.item() for name, v in tensors.items() if not (v.ndim or v.requires_grad)}


def as_tensor(operator: str, name: str, value: Any, kind: str, first: Any) -> Any:
    """Return a number or list that stands for an array as a tensor that suits `first`."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    if _is_traced_scalar(value):
        return torch.as_tensor(value, device=first.device)
    if isinstance(value, np.floating):
        value = float(value)
    if not isinstance(value, (*_NUMBERS, list, tuple)):
        raise InvalidArgumentError(
            f"{operator}: {name} is of type {type(value).__name__}, but must be a tensor, as the "
            "first input is."
        )
    guard_signs(value)
    real = torch.promote_types(first.dtype, torch.float32)
    if not isinstance(value, (list, tuple)):  # A product keeps a changing number symbolic.
        is_float = isinstance(value, (float, torch.SymFloat)) or first.is_floating_point()
        if kind == "float" or (kind == "any" and is_float and not isinstance(value, bool)):
            return first.new_ones((), dtype=real) * value
    check_unmasked(operator, name, value)
    tensor = torch.tensor(value, dtype=real if kind == "float" else None, device=first.device)
    if kind == "any" and tensor.is_floating_point():
        return torch.tensor(value, dtype=real, device=first.device)
    return tensor


def guard_signs(value: Any) -> None:
    """Keep a graph for 0.0, as the value or in its closure, from serving -0.0.

    Dynamo guards a constant by equality, and has no public way to ask for more.
    """
    if is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_guard_zeros)


def _guard_zeros(context: Any) -> None:
    from torch._dynamo import guards, source, variables

    def guard(held: Any) -> None:
        held = held.realize()
        if type(held) is variables.CellVariable:
            held.visit(guard, effects.load_cell(held), seen)
        is_zero = type(held) is variables.ConstantVariable and repr(held.value) in ("0.0", "-0.0")
        if is_zero and held.source and not source.is_constant_source(held.source):
            digits = source.CallFunctionNoArgsSource(source.AttrSource(held.source, "hex"))
            guards.install_guard(digits.make_guard(guards.GuardBuilder.EQUALS_MATCH))

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    effects, value = tracer.output.side_effects, tracer.symbolic_locals["value"]
    seen: dict[int, Any] = {}
    variables.VariableTracker.visit(guard, value, seen)


def _option(operator: str, fields: Fields, value: Any) -> Any:
    name, kind = fields[:2]
    if _is_traced_scalar(value):
        value = torch.as_tensor(value)
    if isinstance(value, torch.Tensor):
        if value.ndim or value.requires_grad:
            raise InvalidArgumentError(
                f"{operator}: {name} is a tensor that has axes or requires a gradient, but must be "
                "one plain value."
            )
        if kind == "float":
            return value.clone()  # The caller may change it before the backward pass.
        value = value.item()
    if not _is_symbol(value):
        guard_signs(value)
        return _checked(operator, fields, value)
    return torch.ones((), dtype=torch.float64, device="cpu") * value if kind == "float" else value


def _constant(value: Any) -> Any:
    """Return a static option as a constant, for which the graph is then specialised."""
    from torch._dynamo.comptime import comptime
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, (tuple, list)):
        return tuple([_constant(item) for item in value])
    comptime(_as_constant)
    guard_signs(value)
    return guard_scalar(value) if isinstance(value, _NUMBERS) else value


def _as_constant(context: Any) -> None:
    """Turn a changing float that is 0 back into a constant, since a symbol's guard has no sign."""
    from torch._dynamo import variables

    known = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    held = known["value"].realize()
    if type(held) is variables.SymNodeVariable and held.source:
        number = held.sym_num.node.hint
        if type(number) is float and not number:
            held.evaluate_expr()
            known["value"] = variables.ConstantVariable.create(number, source=held.source)


def _is_traced_scalar(value: Any) -> bool:
    """Tell whether this is a NumPy scalar, which Dynamo holds as a tensor with no axes."""
    return is_dynamo_compiling() and isinstance(value, (np.ndarray, np.generic)) and not value.ndim


def _is_symbol(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(value, _NUMBERS) and not has_static_value(value)


def _checked(operator: str, fields: Fields, value: Any) -> Any:
    return checked(operator, Option(*fields), value)


def _as_text(operator: str, fields: Fields, value: Any) -> str:
    """An op takes a static option as JSON, since no type of a schema holds them all."""
    return json.dumps(_checked(operator, fields, value))


for _function in _checked, _as_text:
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]
