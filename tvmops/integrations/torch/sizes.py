"""Tests and arithmetic on PyTorch's symbolic sizes."""

from typing import Any

import torch


def decide(condition: Any) -> bool | None:
    # To code that Dynamo traces, a symbol looks like a plain value.
    if not (torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool)):
        return None
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _surely(condition: Any) -> bool:
    return condition if type(condition) is bool else bool(decide(condition))


def _quotient(a: Any, b: Any) -> Any:
    a, b = (-a, -b) if b < 0 else (a, b)
    return torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b


def _select(condition: Any, a: Any, b: Any) -> Any:
    if _surely(condition):  # A guard where one can be had: PyTorch 2.8 has none for `sym_ite`.
        return a
    return b if _surely(torch.sym_not(condition)) else torch.sym_ite(condition, a, b)


OPERATIONS = {
    "div": _quotient,
    "mod": lambda a, b: a - b * _quotient(a, b),
    "min": torch.sym_min,
    "max": torch.sym_max,
    "not": torch.sym_not,
    "select": _select,
}
