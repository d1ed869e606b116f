"""Runs a user's TE code so that its mistakes, loud or silent, become errors that say what to do."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from tvmops.errors import Error, InvalidArgumentError, UnsupportedError
from tvmops.frontend.constants import is_tracing, kept_exact
from tvmops.frontend.recording import Recording

_LIBRARIES = tuple(f"{Path(m.__file__ or '').parent}/" for m in (tvm, np, sys.modules["tvm_ffi"]))
_COMPILER = f"{Path(__file__).parent}/"
_CONDITION = (
    "Python needs a truth value there (in if, and, or, not, a < x < b, max or min), but an "
    "expression has none until the kernel runs. Write te.if_then_else(test, a, b), te.all, te.any, "
    "te.max(a, b) or te.min(a, b), and not NumPy's functions"
)
_NUMPY = (
    "NumPy and math functions work on numbers, not on TE expressions. Use those of te, such as "
    "te.exp, te.sqrt and te.if_then_else"
)
INSTEAD_OF_SCAN = "te.scan is not supported. In its place, write te.recurrence"
_OTHERWISE = 'Fix the sizes in the shape string, as in "*rows 64", or write it with te.compute'
_FIXED_SIZES = f"that function of topi needs fixed sizes. {_OTHERWISE}"
# What TVM, NumPy or Python says, and what it means here.
_ADVICE = {
    "Cannot use and / or / not": _CONDITION,
    "for ** or pow()": "TE has no **. Write x * x, or te.power(x, 2.5)",
    "for abs()": "TE has no abs(). Write te.abs(x)",
    "ufunc": _NUMPY,
    "must be real number": _NUMPY,
    "float() argument must be": _NUMPY,
    "setting an array element": _NUMPY,
    "Reductions are only allowed at the top level": (
        "a reduction must be the whole of its stage. Give te.sum, te.max or te.min a te.compute of "
        "its own, and use that in the next"
    ),
    "multiple types of integer divisions": (
        "both sides of / are integers. Write // for a whole number, or 1.0 * a / b"
    ),
    "cannot be interpreted as an integer": (
        "a size or an int option is not known until the kernel runs, so Python cannot count to it. "
        "Use te.reduce_axis, or index with the stage's own axis"
    ),
    "`te.ComputeOp(": (
        "the function of a te.compute must return one expression, not a tensor. te.stored_as and "
        'te.unrounded take a whole stage, as in te.stored_as(te.compute(...), "int8")'
    ),
    "`prim.convert(": "te's functions take single elements. Call it inside te.compute",
    "`te.TensorLoad(": (
        "an index must be one integer expression, not a slice or a list. To reduce along an axis, "
        "index with k = te.reduce_axis((0, size))"
    ),
    "does not support subscript": "an expression, such as a recurrence's state, has no elements",
    "reducer() missing": "a reduction needs its axis, as in te.sum(x[r, k], axis=k)",
    "object has no attribute": "an expression has no methods. Use a function, as in te.exp(x)",
    "__round__": "TE has no round(). Write te.round(x)",
    "for unary +": "TE has no unary +. Leave it out",
    "_value for typeT.bool": (
        'te.max and te.min take numbers. For "any" or "all", reduce test.astype("int64")'
    ),
    "range of bool": "a test is no number. Use .astype(x.dtype), or te.if_then_else",
    "Number of args to fcompute": "the function of a te.compute needs one parameter for each axis",
    "kDLInt, DLDataTypeCode::kDLUInt": (
        "that operation needs integers. For floats write te.floor(a / b) or te.fmod(a, b)"
    ),
}

_closing = threading.Lock()


@contextlib.contextmanager
def explained(operator: str) -> Iterator[None]:
    """Put the operator's name before any error, with the user's line and no trace of TVM's."""
    try:
        yield
    except Error as error:
        if str(error).startswith(f"{operator}: "):
            raise
        raise type(error)(f"{operator}: {error}") from None
    except RecursionError:
        raise UnsupportedError(
            f"{operator}: the declaration nests too deeply. Split it into several operators."
        ) from None


@contextlib.contextmanager
def users_code(recording: Recording) -> Iterator[None]:
    """Run a declaration's own Python."""
    with _closing:
        _close_traps()
    try:
        with kept_exact(recording):
            yield
    except (Error, RecursionError):
        raise
    except Exception as error:
        raise _translated(error) from None


def _translated(error: Exception) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    files = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    own = [
        f for f in files if _is_python(f) and not f.filename.startswith((*_LIBRARIES, _COMPILER))
    ]
    where = ""
    if own:
        line = f" (`{own[-1].line}`)" if own[-1].line else ""
        where = f"at {Path(own[-1].filename).name}, line {own[-1].lineno}{line}, "
    text = str(error)
    if isinstance(error, AttributeError) and not _is_te(error.obj):
        return UnsupportedError(f"{where}it raised AttributeError: {text.rstrip('.')}.")
    if any(frame.name == "scan" and frame not in own for frame in frames):
        return UnsupportedError(f"{where}{INSTEAD_OF_SCAN}.")
    in_topi = any("/topi/" in frame.filename for frame in frames)
    if in_topi and any(words in text for words in ("constant", "divisible", str(2**64 - 1))):
        return UnsupportedError(f"{where}{_FIXED_SIZES}.")
    in_numpy = any(frame.filename.startswith(_LIBRARIES[1]) for frame in frames)
    called_numpy = bool(own) and "np." in (own[-1].line or "") and "and / or" in text
    for said, advice in () if in_topi and isinstance(error, AttributeError) else _ADVICE.items():
        if in_numpy or called_numpy or said in text:
            return UnsupportedError(f"{where}{_NUMPY if in_numpy or called_numpy else advice}.")
    reason = text.partition("\n")[0].rpartition("is false: ")[2].rstrip(". ")
    if own and own[-1] is frames[-1] and isinstance(error, ValueError | AssertionError):
        return InvalidArgumentError(f"{where}the declaration refused the call: {reason or 'no'}.")
    if in_topi:
        said = f" ({reason})" if reason else ""
        return UnsupportedError(f"{where}topi refused it{said}. {_OTHERWISE}.")
    kind = "TE refused it" if frames[-1] not in own else f"it raised {type(error).__name__}"
    return UnsupportedError(f"{where}{kind}: {reason}.")


def _is_te(value: object) -> bool:
    return isinstance(value, tvm.ir.Expr | te.TensorSlice)


def _is_python(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.endswith((".cc", ".h", ".pxi", ".pyx", "<unknown>"))


@functools.cache
def _close_traps() -> None:
    """Mend what TE gets silently wrong. Outside a declaration, TVM behaves as before."""
    for comparison in (tirx.expr.EqualOp, tirx.expr.NotEqualOp):
        comparison.__bool__ = _loud(comparison.__bool__)
    # Without a name for a load, TVM writes a warning to standard error while it words an error.
    tvm.ir.register_op_attr("te.tensor_load", "TScriptPrinterName", "tensor_load")
    for kind in (te.Tensor, te.TensorSlice):  # Python would take it for an endless sequence.
        kind.__iter__ = _not_iterable
    for kind in (te.Tensor, te.TensorSlice, tvm.ir.Expr):
        kind.__array_function__ = _not_an_array


def _loud(truth: Any) -> Any:
    """`if x[i] == 0` asks whether the two are one object, and so always takes the same branch."""

    def checked(comparison: Any) -> bool:
        by_user = is_tracing() and not sys._getframe(1).f_code.co_filename.startswith(_LIBRARIES[0])
        a, b = comparison.a, comparison.b
        if by_user and not (isinstance(a, tvm.ir.Expr) and a.same_as(b)):
            raise ValueError("Cannot use and / or / not")
        return truth(comparison)

    return checked


def _not_iterable(tensor: Any) -> Any:
    if is_tracing():
        raise UnsupportedError(
            "a TE tensor cannot be looped over or given to NumPy. Index it inside te.compute, and "
            "reduce it with te.sum, te.max or te.min."
        )
    raise TypeError(f"{type(tensor).__name__} is not iterable")


def _not_an_array(value: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """np.sum or np.mean would take a tensor for one object, and return it as it is."""
    if is_tracing():
        raise TypeError("ufunc")
    return function._implementation(*args, **kwargs)
