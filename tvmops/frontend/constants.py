"""Keeps TE from changing a declaration's constants and casts before they can be read.

TE makes a Python float a float32, folds `x * 0` to 0 whatever x is, rounds the constants that it
folds, and drops a cast between equal types. So during a trace each constant that meets a float is
handed over inside a cast to the body's type, which TE does not look into.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx, topi
from tvm.ir.prim import _ffi_api as operators

from tvmops.errors import UnsupportedError
from tvmops.frontend.arithmetic import FUNCTIONS
from tvmops.frontend.recording import Recording, check_stages, current, recorded

_COMPARISONS = ("_OpEQ", "_OpNE", "_OpLT", "_OpLE", "_OpGT", "_OpGE")
# Where TE's Python layer passes operands to C++.
_DOORS = {
    operators: (
        *("_OpAdd", "_OpSub", "_OpMul", "_OpDiv", "_OpMin", "_OpMax", "_OpIfThenElse"),
        *_COMPARISONS,
        *("ceil", "convert"),
    ),
    tirx._ffi_api: ("_OpPow", "abs", "floor", "trunc", "round", "nearbyint"),
    topi.cpp: ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"),
}
_NARROW = ("float32", "float16", "bfloat16", "int32")


def is_tracing() -> bool:
    return current() is not None


@contextlib.contextmanager
def kept_exact(trace: Recording) -> Iterator[None]:
    """Run TE code, whose arithmetic has the recording's type."""
    with recorded(trace):
        yield
    # What the body has made is gone by now, unless it is in a cycle. The rest came from outside.
    if any(held() is not None for held in trace.integers):
        gc.collect()
    for found in (found for held in trace.integers if (found := held()) is not None):
        raise UnsupportedError(
            f"it uses the int32 constant {found}, which was made outside the body. There te.const "
            "drops a fraction without a word, so that te.const(2.5) is 2. Use a plain Python "
            'number, or give the type, as in te.const(2.5, "float64") or te.const(2, "int64").'
        )


def _type_of(value: Any) -> str:
    if isinstance(value, te.Tensor | te.TensorSlice):
        return str(value.dtype)
    if tvm.ir.is_prim_expr(value):
        return str(value.ty.dtype)
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, int | np.integer):
        return "int"
    return "float" if isinstance(value, float | np.floating) else ""


def _number(value: Any) -> Any:
    """Return a constant's value, or None for anything else, a truth value included."""
    kind = _type_of(value)
    if isinstance(value, tirx.FloatImm | tirx.IntImm) and kind != "bool":
        return value.value
    return value if kind in ("int", "float") else None


def _guarded(trace: Recording, operands: Any) -> list[Any]:
    kinds, numbers = list(map(_type_of, operands)), list(map(_number, operands))
    trace.integers += [
        weakref.ref(operand)
        for operand, kind in zip(operands, kinds, strict=True)
        if kind == "int32" and isinstance(operand, tvm.ir.Expr)
    ]
    floats, result = any("float" in kind for kind in kinds), list(operands)
    folds = sum(number is not None for number in numbers) > 1
    for place, number in enumerate(numbers):
        if number is not None and floats:
            dtype = "float64" if kinds[place] == "float64" else trace.real
            result[place] = tirx.Cast(dtype, tirx.FloatImm("float64", float(number)))
        elif number is not None and folds:  # In 32 bits, the result might wrap.
            result[place] = tirx.IntImm("int64", int(number))
    return result


def _door(trace: Recording, plain: Any, *operands: Any) -> Any:
    return plain(*_guarded(trace, operands))


def _of_floats(trace: Recording, plain: Any, *operands: Any) -> Any:
    return plain(*_guarded(trace, [*operands, 0.0])[:-1])


def _stage_body(trace: Recording, plain: Any, values: Any) -> Any:
    trace.stages += 1
    check_stages(trace.stages)
    return plain([_guarded(trace, [value])[0] for value in values])


class _DefaultType(str):
    """Marks the type that `te.const` takes when it is given none, under any name for it."""


def _const(trace: Recording, plain: Any, value: Any, dtype: Any = None, span: Any = None) -> Any:
    if _type_of(value) == "float" and isinstance(dtype, _DefaultType):
        return plain(float(value), trace.real, span)
    return plain(value, dtype, span)


def _cast(trace: Recording, plain: Any, dtype: Any, value: Any, span: Any) -> Any:
    (value,) = _guarded(trace, [value])
    dtype = trace.real if str(dtype) == "float" else dtype  # As topi writes it. TE takes 32 bits.
    if str(dtype) in _NARROW and _type_of(value) == str(dtype) and _number(value) is None:
        return tirx.Cast(dtype, value)  # The kernel may hold the value in a wider type.
    if str(dtype) == "int32" and isinstance(value, tirx.IntImm) and abs(value.value) >= 2**31:
        return tirx.Cast(dtype, value)
    return plain(dtype, value, span)


def _math(trace: Recording, plain: Any, dtype: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """TE gives sqrt(2) the type of its operand, and would later cut it to an integer."""
    is_math = str(name).removeprefix("tirx.") in FUNCTIONS
    return plain(trace.real if is_math and "int" in str(dtype) else dtype, name, *args, **kwargs)


def _as_read(value: Any) -> Any:
    return te.compute((), lambda: value, "init")() if isinstance(value, tirx.Cast) else value


def _reduction(trace: Recording, plain: Any, reduction: Any, *operands: Any) -> Any:
    """Its `init` must be a bare constant or a read, and our constants are casts."""
    return plain(
        reduction, *operands[:5], [_as_read(x) for given in operands[5:] for x in given or ()]
    )


def intercept(module: Any, name: str, handler: Callable[..., Any]) -> None:
    """During a trace, a function's calls go to `handler`, after the recording and the function."""
    plain = getattr(module, name)

    @functools.wraps(plain)
    def during_a_trace(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        return handler(trace, plain, *args, **kwargs) if trace else plain(*args, **kwargs)

    setattr(module, name, during_a_trace)


for _module, _names in _DOORS.items():
    for _name in _names:
        intercept(_module, _name, _door)
intercept(tirx._ffi_api, "_OpLogAddExp", _of_floats)
intercept(te.operation, "convert", _stage_body)
te.const.__defaults__ = (_DefaultType("int32"), None)
intercept(tirx, "const", _const)
intercept(operators, "_cast", _cast)
intercept(tirx.op, "call_intrin", _math)
intercept(tirx.Reduce, "__init__", _reduction)
