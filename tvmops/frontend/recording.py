"""What a trace notes beside the TE stages, which have no place for it."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tvmops.errors import UnsupportedError

# Twenty steps of Sinkhorn's algorithm have 80, and take some seconds to compile.
MOST_STAGES = 4096

# The tags of a stage that only gives a result its type. The second is followed by that type.
UNROUNDED, STORED_AS = "tvmops.unrounded", "tvmops.stored_as."


@dataclass(frozen=True)
class HandWritten:
    """A call's TE tensors, as in `CustomGradient`."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    upstreams: tuple[Any, ...] = ()
    gradients: tuple[Any, ...] = ()


@dataclass
class Recording:
    """`real` is the body's type. `sizes` says what the variables of flattened axes stand for."""

    real: str
    differentiates: bool = False
    stages: int = 0
    requirements: list[tuple[Any, str]] = field(default_factory=list)
    ranges: list[tuple[Any, str]] = field(default_factory=list)  # Those of inner calls' options.
    hand_written: list[HandWritten] = field(default_factory=list)
    sizes: list[tuple[Any, Any]] = field(default_factory=list)
    integers: list[weakref.ref[Any]] = field(default_factory=list)  # The int32 ones that it used.


_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("trace", default=None)


def current() -> Recording | None:
    return _current.get()


def in_a_body(subject: str) -> Recording:
    if (found := _current.get()) is None:
        raise UnsupportedError(
            f"{subject}: this works on TE tensors only inside the body of a tvmops operator."
        )
    return found


@contextlib.contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    token = _current.set(recording)
    try:
        yield
    finally:
        _current.reset(token)


def check_stages(count: int) -> None:
    if count > MOST_STAGES:
        raise UnsupportedError(
            f"it has more than {MOST_STAGES} stages, which is the limit. Declare a few steps, and "
            "call that operator in a loop."
        )
