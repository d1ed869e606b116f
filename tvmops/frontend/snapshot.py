"""Tells cheaply whether tracing a function again could give another result.

A trace takes a millisecond, and a small call a few microseconds. So a call first compares all that
the function can see: its code, defaults, closure and globals, and the same of its helpers. If any
of these could have changed in place, the declaration is traced again.
"""

import dis
import functools
import itertools
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te, tirx
from tvmops.runtime.operator import Operator

_STEADY_PACKAGES = ("tvm", "tvmops", "math", "operator", "_operator", "functools", "itertools")
_STEADY_BUILTINS = frozenset(
    "AssertionError TypeError ValueError abs all any bool dict enumerate float int isinstance len "  # noqa: SIM905
    "list map max min pow range reversed round str sum tuple zip".split()
)
_STEADY_NUMPY = frozenset(("e", "exp", "inf", "log", "nan", "pi", "sqrt"))


class _ChangeableError(Exception):
    """A function sees something whose content may change."""


def snapshot(*functions: Any) -> Hashable | None:
    """Return a value that differs if the functions may behave differently, or None if unknown."""
    try:
        return _of(functions, [])
    except (_ChangeableError, KeyError, ValueError, RecursionError):  # Or a name has no value yet.
        return None


def _of(value: Any, seen: list[Any]) -> Hashable:
    kind: Any = type(value)
    if kind is float or isinstance(value, np.floating):
        return kind, float(value).hex()  # This tells -0.0 from 0.0, and NaN equals itself.
    if kind in (int, bool, str) or value is None or value is te or value is tirx:
        return kind, value
    if kind in (tuple, list):
        return kind, *[_of(item, seen) for item in value]
    if kind is dict:
        return kind, _of(tuple(value.items()), seen)
    if isinstance(value, Operator) and (parts := getattr(value, "_parts", None)):
        return value._signature, _of((parts["body"], parts.get("gradient")), seen)
    if kind in (ModuleType, FunctionType, BuiltinFunctionType):
        home = value.__name__ if kind is ModuleType else value.__module__ or ""
        if home.partition(".")[0] in _STEADY_PACKAGES and not hasattr(value, "__wrapped__"):
            return value
    if kind is not FunctionType or vars(value):
        raise _ChangeableError
    if value in seen:
        return seen.index(value)
    seen.append(value)
    space, (names, numpy_only) = value.__globals__, _globals(value.__code__)
    found = [cell.cell_contents for cell in value.__closure__ or ()]
    for name in names:
        if name in space and not (space[name] is np and name in numpy_only):
            found.append(space[name])
        elif name in space or name in _STEADY_BUILTINS:
            found.append(name)
        else:
            raise _ChangeableError
    return value.__code__, _of((found, value.__defaults__, value.__kwdefaults__), seen)


@functools.lru_cache(1024)
def _globals(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals that the code reads, and those whose attributes it uses are steady."""
    reads: dict[str, bool] = {}
    steps = list(dis.get_instructions(code))
    for step, following in itertools.pairwise(steps):
        if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _STEADY_PACKAGES:
            reads["__import__"] = False
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval
            reads[step.argval] = reads.get(step.argval, True) and attribute in _STEADY_NUMPY
    for inner in (const for const in code.co_consts if isinstance(const, CodeType)):
        names, steady = _globals(inner)
        reads |= {name: reads.get(name, True) and name in steady for name in names}
    return tuple(reads), frozenset(name for name, steady in reads.items() if steady)
