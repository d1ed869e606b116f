"""`transform`: a function of single elements, as an operator on arrays that broadcast."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tvmops.errors import CallError
from tvmops.frontend.declaration import Declared, UserOperator
from tvmops.runtime.differentiable import BY_IDENTITY, Wrt, tracer
from tvmops.runtime.signature import Input, Signature

_CALL = "The call is transform(fn, *arrays), as in transform(lambda a, b: a * te.exp(b), x, y)."


class Transform:
    """Apply a function of TE expressions to each element of arrays that broadcast as in NumPy.

        transform(lambda a, b: a * te.exp(b), x, y)

    The arrays hold floats, integers or bools, and the function may return a tuple. A result of
    floats has the type of the first array of floats, or else float32. The gradient is derived, and
    that of a broadcast array is summed back to its shape. A kernel is found by what the function
    computes, so a fresh lambda with the same body compiles nothing. A constant is part of the
    kernel: pass a value that changes often as one more array.
    """

    __name__ = __qualname__ = "transform"

    def __get__(self, instance: object, owner: type | None = None) -> "Transform":
        return self  # As for an operator, help() then shows a function.

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return "<tvmops operator transform(fn, *arrays)>"

    def __call__(self, fn: Callable[..., Any], /, *arrays: Any, out: Any = None) -> Any:
        keywords = {} if out is None else {"out": out}
        if graphs := _tracer(arrays):
            return graphs.call((self, fn), arrays, keywords)
        return self._operator(fn, len(arrays))(*arrays, **keywords)

    def value_and_grad(
        self,
        fn: Callable[..., Any],
        /,
        *arrays: Any,
        wrt: Wrt = 0,
        upstream: Any = None,
        out: Any = None,
    ) -> tuple[Any, Any]:
        """Return the value and its gradient. `wrt` counts the arrays, or names fn's parameters."""
        if graphs := _tracer(arrays):
            return graphs.value_and_grad((self, fn), arrays, {}, wrt, upstream, out)
        operator = self._operator(fn, len(arrays))
        return operator.value_and_grad(*arrays, wrt=wrt, upstream=upstream, out=out)

    def vjp(
        self, fn: Callable[..., Any], /, *arrays: Any, wrt: Wrt = 0
    ) -> tuple[Any, Callable[..., Any]]:
        """Return the value, and a function from an upstream gradient to the arrays' gradients."""
        if graphs := _tracer(arrays):
            return graphs.vjp((self, fn), arrays, {}, wrt)
        return self._operator(fn, len(arrays)).vjp(*arrays, wrt=wrt)

    def jvp(
        self, fn: Callable[..., Any], /, *arrays: Any, tangent: Any, wrt: Wrt = 0
    ) -> tuple[Any, Any]:
        """Return the value, and its derivative in the direction of `tangent`."""
        return self._operator(fn, len(arrays)).jvp(*arrays, tangent=tangent, wrt=wrt)

    def _operator(self, fn: Callable[..., Any], count: int) -> Declared[...]:
        signature, *kept = _shared(_names(fn, count))
        operator: Declared[...] = UserOperator(signature, fn)
        operator._plans, operator._shortcuts, operator._derived = kept
        return operator


def _tracer(arrays: tuple[Any, ...]) -> Any:
    return tracer(arrays[0], arrays, {}) if arrays else None


@functools.lru_cache(256)
def _shared(names: tuple[str, ...]) -> tuple[Signature, dict, dict, dict]:
    """Functions with the same parameters share their plans, whose keys tell them apart."""
    inputs = tuple(Input(name, (), "any") for name in names)
    return Signature("transform", "", inputs, (), broadcasts=True), {}, {}, {}


def _names(fn: Any, count: int) -> tuple[str, ...]:
    """Name the arrays after the parameters that take them."""
    if not callable(fn) or not count:
        problem = "there is no array" if callable(fn) else f"fn is a {type(fn).__name__}"
        raise CallError(f"transform: {problem}. {_CALL}")
    if type(fn) is FunctionType and fn.__code__.co_argcount == count:
        return fn.__code__.co_varnames[:count]
    try:
        bound = inspect.signature(fn).bind(*range(count)).arguments
    except ValueError:  # It has no signature to read.
        bound = {}
    except TypeError:
        raise CallError(
            f"transform: fn takes {inspect.signature(fn)}, but there "
            f"{'is 1 array' if count == 1 else f'are {count} arrays'}. {_CALL}"
        ) from None
    named = {place: name for name, place in bound.items() if isinstance(place, int)}
    return tuple(named.get(place, f"array{place}") for place in range(count))


transform = Transform()
BY_IDENTITY[id(transform)] = transform
transform.__signature__ = inspect.signature(transform.__call__)  # type: ignore[attr-defined]
