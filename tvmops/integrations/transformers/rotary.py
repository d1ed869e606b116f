"""Replaces the function with which an attention layer rotates its queries and keys.

It is a global of the model's file, which other instances share. So this instance runs its class's
own code with other globals.
"""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, ClassVar

import torch
from transformers import AttentionInterface

from tvmops.integrations.transformers.recomputing import repeatable
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    is_recorded_eagerly,
    own_forward,
    takes,
)
from tvmops.ops.rope import rope


def proposals(module: Module, _: Any, keywords: Mapping[str, Any]) -> list[Replacement]:
    called = globals_of(own_forward(module))
    names = tuple(name for name, value in called.items() if _takes_tables(value))
    if not names and registry_in(called) and keywords.get("position_embeddings") is not None:
        raise Declined("it does not rotate by a function of cos and sin")
    forms = (False, _as_given), (True, _as_given), (False, _doubled), (True, _first_half_in_pairs)
    return [Rotary(names, interleaved, table) for interleaved, table in forms if names]


def _as_given(table: Any) -> Any:
    return table


def _doubled(table: Any) -> Any:
    return torch.cat([table, table], -1)


def _first_half_in_pairs(table: Any) -> Any:
    return table[..., : table.shape[-1] // 2].repeat_interleave(2, -1)


def globals_of(forward: Forward) -> dict[str, Any]:
    """Return the globals that a method reads, behind its decorators."""
    own = inspect.unwrap(forward)
    if not isinstance(own, FunctionType):
        return {}
    return {n: own.__globals__[n] for n in own.__code__.co_names if n in own.__globals__}


def registry_in(names: Mapping[str, Any]) -> Any:
    """Return the registry of attention functions, which only an attention layer reads, or None."""
    return next((v for v in names.values() if isinstance(v, AttentionInterface)), None)


@dataclass(frozen=True)
class Rotary(Replacement):
    names: tuple[str, ...]
    interleaved: bool
    table: Forward  # Gives the model's table a column for each one that is rotated.
    unused: ClassVar[str] = "the layer does not rotate, or not as our kernel does"

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        own = _rebound(forward, self) if is_recorded_eagerly() else forward
        return own(module, *args, **kwargs)


def _takes_tables(value: Any) -> bool:
    """The package `kernels` makes a module of the function."""
    function = value.forward if isinstance(value, torch.nn.Module) else value
    return inspect.isroutine(function) and {"cos", "sin"} <= _parameters(function)


def _parameters(function: Any) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # It is written in C.
        return set()


@functools.cache
def _rebound(function: Any, rotary: Rotary) -> FunctionType:
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        new = CellType(_rebound(inner, rotary))
        cells = cells and tuple(new if cell == CellType(inner) else cell for cell in cells)
    else:
        ours = {n: functools.partial(_rotate, scope[n], rotary) for n in rotary.names}
        scope = scope | ours
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotate(original: Forward, rotary: Rotary, /, *args: Any, **kwargs: Any) -> Any:
    """Take some arrays and then the two tables. Their heads may come before or after the length."""
    given = [*args, *(kwargs[name] for name in ("cos", "sin") if name in kwargs)]
    others = {name: value for name, value in kwargs.items() if name not in ("cos", "sin")}
    heads_axis = others.pop("unsqueeze_dim", 1)
    if others or len(given) < 3 or not all(map(torch.is_tensor, given)) or not takes(*given):
        return original(*args, **kwargs)
    arrays, (cos, sin) = given[:-2], map(rotary.table, given[-2:])
    arrays = [x.transpose(1, heads_axis) for x in arrays if x.ndim == 4 and heads_axis in (1, 2)]
    if len(arrays) + 2 < len(given) or not all(_fits(x, cos, sin) for x in arrays):
        return original(*args, **kwargs)
    dtypes = [cos.dtype] * len(arrays)
    if any(x.dtype != cos.dtype for x in arrays):  # Models differ in the result's type.
        named = {name: v[:0] if torch.is_tensor(v) else v for name, v in kwargs.items()}
        empty = original(*(x[:0] for x in args), **named)
        dtypes = [y.dtype for y in (empty if isinstance(empty, tuple) else (empty,))]
    results = [
        repeatable(rope, x.to(dtype), cos, sin, interleaved=rotary.interleaved).transpose(
            1, heads_axis
        )
        for x, dtype in zip(arrays, dtypes, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _fits(x: Any, cos: Any, sin: Any) -> bool:
    if cos.ndim != 3 or sin.shape != cos.shape:
        return False
    batch, length, rotated = cos.shape
    return batch in (1, len(x)) and length == x.shape[2] and rotated <= x.shape[3]
