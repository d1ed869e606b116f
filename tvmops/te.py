"""All of TVM's tensor expressions, and what a tvmops declaration may use beside them."""

from typing import Any

import numpy as np

from tvmops.codegen.toolchain import import_tvm as _import_tvm
from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.frontend import recording as _recording
from tvmops.runtime.dtypes import FLOATS

_import_tvm()

import tvm  # noqa: E402
from tvm.te import *  # noqa: E402, F403

from tvmops.frontend.extensions import (  # noqa: E402, F401
    argmax,
    argmin,
    logsumexp,
    prod,
    recurrence,
    scatter,
    stop_gradient,
    topk,
    uniform,
)

_STORED = (*FLOATS, "int8", "uint8", "int32")


def unrounded(tensor: Any) -> Any:
    """Return a result that keeps the arithmetic's type: float32 for 16-bit inputs."""
    return _tagged("te.unrounded", tensor, _recording.UNROUNDED)


def stored_as(tensor: Any, dtype: Any) -> Any:
    """Return a result of a float type, int8, uint8 or int32.

    On its way to an integer a value is cut toward 0 and saturates, and NaN gives 0.
    """
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    if name not in _STORED:
        raise UnsupportedError(
            f"te.stored_as is given the type {name}, but takes {', '.join(_STORED)}."
        )
    return _tagged("te.stored_as", tensor, _recording.STORED_AS + name)


def require(condition: Any, message: str) -> None:
    """Raise InvalidArgumentError with this message in a call whose sizes or options fail a test."""
    recording = _recording.in_a_body("te.require")
    if not isinstance(message, str):
        raise UnsupportedError(f"te.require is given the message {message!r}, but needs a str.")
    if not isinstance(condition, bool | np.bool_):
        recording.requirements.append((condition, message))
    elif not condition:
        raise InvalidArgumentError(f"{message.rstrip('.')}.")


def _tagged(subject: str, tensor: Any, tag: str) -> Any:
    from tvmops.frontend.tensors import as_tensor, copied

    return copied(as_tensor(tensor, f"{subject} is given", "needs a"), tag=tag)


def __getattr__(name: str) -> Any:
    return getattr(tvm.te, name)
