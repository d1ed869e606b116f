"""What a trace notes beside the TE stages, which have no place for it."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmops.codegen.toolchain import te
from tvmops.errors import UnsupportedError

# Twenty steps of Sinkhorn's algorithm have 80, and take some seconds to compile.
MOST_STAGES = 4096

# The tags of a stage that only gives a result its type. The second is followed by that type.
UNROUNDED, STORED_AS = "tvmops.unrounded", "tvmops.stored_as."
RETYPED = "tvmops.retyped"  # The tag of a cast that only changes the type that TE sees.
MARK = "tvmops."  # It starts the name of a call that stands for one of our own operations.


@dataclass(frozen=True)
class Recurrence:
    """`parts` are the steps, which read the placeholder `old`, and the first states."""

    parts: tuple[Any, ...]
    old: Any
    axis: int
    reverse: bool


@dataclass(frozen=True)
class Scatter:
    parts: tuple[Any, ...]  # The terms, and then each index.


@dataclass(frozen=True)
class Largest:
    parts: tuple[Any, ...]  # The one tensor.


Special = Recurrence | Scatter | Largest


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
    specials: dict[Any, Special] = field(default_factory=dict)  # By their placeholders' operations.

    def special(self, shape: Sequence[Any], dtype: str, name: str, meaning: Special) -> Any:
        tensor = te.placeholder(shape, dtype, name)
        self.specials[tensor.op] = meaning
        return tensor


def marked(expr: Any) -> tuple[str, list[Any]] | None:
    """Return the name and the operands of one of our own operations."""
    is_extern = getattr(getattr(expr, "op", None), "name", "").endswith("call_pure_extern")
    name, *operands = expr.args if is_extern else [None]
    text = str(getattr(name, "value", name))
    return (text.removeprefix(MARK), operands) if text.startswith(MARK) else None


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
