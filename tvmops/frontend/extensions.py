"""What a declaration may use beyond TE: more reducers, scans, scatters, top-k and random numbers.

TE has no form for these. An expression is marked by a call, and a tensor is a placeholder whose
meaning the recording holds.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tvmops.errors import UnsupportedError
from tvmops.frontend.recording import MARK, Largest, Recurrence, Scatter, in_a_body
from tvmops.frontend.tensors import as_tensor, is_expression, kind_of
from tvmops.ir.operations import INSIDE, STOP, UNIFORM
from tvmops.runtime.dtypes import INDEX

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))


def _mark(name: str, dtype: str | None, *operands: Any) -> Any:
    in_a_body(f"te.{name}")
    for value in operands:
        if not (is_expression(value) or isinstance(value, int | float)):
            raise UnsupportedError(f"te.{name} is given {kind_of(value)}, but needs an expression.")
    given = [tvm.runtime.convert(value) for value in operands]
    return tirx.call_pure_extern(dtype or str(given[0].ty.dtype), MARK + name, *given)


def prod(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Any:
    """Reduce by multiplying. The gradient is right at zeros."""
    return _product(expr, axis, where, init)


def argmax(expr: Any, axis: Any, where: Any = None) -> Any:
    """Reduce to the index of the first largest term, or of the first NaN. No term gives -1."""
    return te.min(_mark("argmax", INDEX, expr), axis=_axes(axis), where=where)


def argmin(expr: Any, axis: Any, where: Any = None) -> Any:
    """Reduce to the index of the first smallest term, or of the first NaN. No term gives -1."""
    return te.min(_mark("argmin", INDEX, expr), axis=_axes(axis), where=where)


def logsumexp(expr: Any, axis: Any, where: Any = None) -> Any:
    """Reduce to log(sum(exp(expr))), with no overflow."""
    real = in_a_body("te.logsumexp").real
    return te.max(_mark("logsumexp", real, expr), axis=_axes(axis), where=where)


def _axes(axis: Any) -> list[Any]:
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    if not (axes and all(isinstance(own, tirx.IterVar) for own in axes)):
        raise UnsupportedError("a reduction needs its axis, made by te.reduce_axis((0, size)).")
    return axes


def stop_gradient(x: Any) -> Any:
    """Return an expression or a tensor as it is, with a derivative of 0."""
    if isinstance(x, te.Tensor):
        return te.compute(x.shape, lambda *point: _mark(STOP, None, x(*point)), x.op.name)
    return _mark(STOP, None, x)


def uniform(seed: Any, *indices: Any) -> Any:
    """Return a number in [0, 1) that depends only on these integers, on every target."""
    return _mark(UNIFORM, in_a_body("te.uniform").real, seed, *indices)


def recurrence(
    shape: Sequence[Any], step: Callable[..., Any], *, init: Any, axis: int, reverse: bool = False
) -> Any:
    """Return h, where `h[i] = step(h[i - 1], *indices)` along `axis`, or from the end in `reverse`.

    `init` stands for h before its first element. It is a number, or a function of the other
    indices.
    """
    recording, shape = in_a_body("te.recurrence"), _sizes("the shape of te.recurrence", shape)
    if isinstance(init, te.Tensor | tuple | list):
        raise UnsupportedError(
            f"the init of te.recurrence is {kind_of(init)}, but the state is one number for each "
            "element. Give a number, or a function of the other indices."
        )
    if not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
        raise UnsupportedError(
            f"the axis of te.recurrence is {axis}, but must number one of its {len(shape)} axes."
        )
    axis %= len(shape)
    others = shape[:axis] + shape[axis + 1 :]
    _check_arity("the step of te.recurrence", step, 1 + len(shape), "the old state, and each index")
    if callable(init) and not is_expression(init):
        _check_arity("the init of te.recurrence", init, len(others), "each index but the axis's")
        first = te.compute(others, lambda *point: init(*point), "init")
    else:
        first = te.compute(others, lambda *_: init, "init")
    dtype = INDEX if "float" not in str(first.dtype) else str(first.dtype)
    for _ in range(2):  # With `init=0`, only the step tells that the state is a float.
        old = te.placeholder(shape, dtype, "state")
        steps = _steps(old, step)
        if "float" in dtype or "float" not in str(steps.dtype):
            break
        dtype = str(steps.dtype)
    return recording.special(
        shape, dtype, "recurrence", Recurrence((steps, first), old, axis, bool(reverse))
    )


def _steps(old: Any, step: Callable[..., Any]) -> Any:
    return te.compute(old.shape, lambda *point: step(old(*point), *point), "step")


def scatter(shape: Sequence[Any], extents: Sequence[Any], entry: Callable[..., Any]) -> Any:
    """Return zeros, plus each `entry(*k) -> (indices, value)` for `k` in `extents`."""
    recording, shape = in_a_body("te.scatter"), _sizes("the shape of te.scatter", shape)
    extents = _sizes("the extents of te.scatter", extents)
    _check_arity("the entry of te.scatter", entry, len(extents), "an index for each extent")

    def part(place: int) -> Any:
        def element(*point: Any) -> Any:
            found = entry(*point)
            indices = found[0] if isinstance(found, tuple) and len(found) == 2 else None
            indices = indices if isinstance(indices, tuple | list) else [indices]
            if len(indices) != len(shape) or any(index is None for index in indices):
                raise UnsupportedError(
                    "the entry of te.scatter must return (indices, value), "
                    f"with {len(shape)} indices."
                )
            return [*indices, found[1]][place]

        return te.compute(extents, element, "entry")

    parts = tuple(map(part, range(-1, len(shape))))
    dtype = str(parts[0].dtype) if "float" in str(parts[0].dtype) else INDEX
    return recording.special(shape, dtype, "scatter", Scatter(parts))


def topk(tensor: Any, k: Any) -> tuple[Any, Any]:
    """Return the values and indices of the `k` largest along the last axis, the largest first.

    NaN is the largest, and of equal elements the first comes first.
    """
    recording, tensor = in_a_body("te.topk"), as_tensor(tensor, "te.topk is given", "needs a")
    if not tensor.ndim:
        raise UnsupportedError("te.topk is given one number, but needs an axis.")
    k = tirx.IntImm(INDEX, k) if isinstance(k, int) else k
    within = te.all(k >= 0, k <= tensor.shape[-1])
    recording.requirements.append(
        (within, "k of te.topk must be from 0 to the size of the last axis")
    )
    shape = [*tensor.shape[:-1], k]
    indices = recording.special(shape, INDEX, "indices", Largest((tensor,)))

    def value(*point: Any) -> Any:
        return tensor(*point[:-1], _mark(INSIDE, None, indices(*point)))

    return te.compute(shape, value, "largest"), indices


def _sizes(subject: str, given: Any) -> list[Any]:
    if isinstance(given, int) or is_expression(given):
        raise UnsupportedError(f"{subject} must be a tuple. For one size, write (n,).")
    return list(given)


def _check_arity(subject: str, function: Any, count: int, meaning: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise UnsupportedError(
            f"{subject} must be a function of {count} arguments: {meaning}."
        ) from None
