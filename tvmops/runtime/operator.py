"""The callable that users hold: the call, `value_and_grad` and `vjp`."""

import functools
import struct
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Generic, ParamSpec, Self

import numpy as np

from tvmops.errors import CallError, InvalidArgumentError
from tvmops.runtime import faults
from tvmops.runtime.arrays import (
    address,
    allocate_like,
    as_array,
    check_out,
    readable,
    typed_if_empty,
)
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.library import Kernel
from tvmops.runtime.plan import Layout, Plan, make_plan
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant

P = ParamSpec("P")
Arrays = Sequence[np.ndarray | None]
Wrt = str | int | tuple[str | int, ...]

# Recent plans for each operator. A miss costs some tens of microseconds and compiles nothing.
PLANS_KEPT = 64


class Operator(Generic[P]):
    """An operator with its gradients. A subclass says where the kernels come from."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._names = tuple(spec.name for spec in signature.inputs)
        self._positional = sum(not spec.keyword for spec in signature.inputs)
        self._pack = struct.Struct(f"{len(signature.pointer_slots)}Q").pack
        self._cached_plan = functools.lru_cache(PLANS_KEPT, typed=True)(self._new_plan)
        self.__name__ = self.__qualname__ = signature.name
        self.__doc__ = signature.doc
        self.__signature__ = signature.python()

    def _kernel(self, variant: Variant) -> Kernel:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this method, help() takes an operator for a function and shows its signature.
        return self

    def __repr__(self) -> str:
        return f"<tvmops operator {self.__name__}{self.__signature__}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        arrays = self._bind(args, kwargs)
        plan = self._plan(arrays, (), kwargs)
        return self._launch(plan, arrays, _clean(plan, arrays), None, [None] * len(arrays))

    def value_and_grad(
        self, /, *args: Any, wrt: Wrt = 0, upstream: Any = None, out: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Return the value and its gradient, from one fused pass.

        `wrt` is an input's name or position, or a tuple of these, which gives a tuple of
        gradients. `upstream` is the gradient that arrives at the result, and defaults to ones.
        `out` receives a single gradient. For a loss it may be the first input itself.
        """
        arrays = self._bind(args, kwargs)
        plan = self._plan(arrays, self._positions(wrt), kwargs)
        value, gradients = self._differentiate(plan, arrays, upstream, out)
        return value, gradients if isinstance(wrt, tuple | list) else gradients[0]

    def vjp(self, /, *args: Any, wrt: Wrt = 0, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the value, and a function from an upstream gradient to the inputs' gradients.

        The function keeps the inputs and nothing else. It may be called many times while they
        are unchanged.
        """
        arrays = self._bind(args, kwargs)
        backward = self._plan(arrays, self._positions(wrt), kwargs)
        forward = self._plan(arrays, (), kwargs)
        clean = _clean(forward, arrays)
        value = self._launch(forward, arrays, clean, None, [None] * len(arrays))
        kept = [
            None if given is None else array for given, array in zip(arrays, clean, strict=True)
        ]

        def pullback(upstream: Any = None) -> Any:
            gradients = self._differentiate(backward, kept, upstream, None)[1]
            return gradients if isinstance(wrt, tuple | list) else gradients[0]

        return value, pullback

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrays:
        """Return the array arguments in order, and leave only the options in `kwargs`."""
        if len(args) > self._positional:
            raise self._call_error(f"at most {self._positional} arguments go by position")
        arrays: list[np.ndarray | None] = []
        for position, spec in enumerate(self._signature.inputs):
            if position >= len(args):
                value = kwargs.pop(spec.name, None)
            elif spec.name in kwargs:
                raise self._call_error(f"{spec.name} is given twice")
            else:
                value = args[position]
            if value is None and not spec.optional:
                raise self._call_error(f"{spec.name} is missing")
            array = None if value is None else as_array(self.__name__, spec.name, value)
            if spec.kind != "float" and isinstance(value, list | tuple):
                array = typed_if_empty(array, arrays[0])
            arrays.append(array)
        return arrays

    def _call_error(self, problem: str) -> CallError:
        name = self.__name__
        return CallError(f"{name}: {problem}. The call is {name}{self.__signature__}.")

    def _positions(self, wrt: Any) -> tuple[int, ...]:
        if type(wrt) is int and wrt == 0:
            return (0,)
        positions = []
        for item in wrt if isinstance(wrt, tuple | list) else (wrt,):
            if isinstance(item, str) and item in self._names:
                positions.append(self._names.index(item))
            elif isinstance(item, Integral) and not isinstance(item, bool):
                positions.append(int(item))
            else:
                positions.append(-1)
        known = set(range(len(self._names)))
        if not positions or len(known.intersection(positions)) < len(positions):
            raise InvalidArgumentError(
                f"{self.__name__}: wrt is {wrt!r}, but must give the name or position of one or "
                f"more different inputs: {', '.join(self._names)}."
            )
        return tuple(positions)

    def _plan(self, arrays: Arrays, wrt: tuple[int, ...], options: dict[str, Any]) -> Plan:
        layouts = tuple([None if a is None else (a.shape, a.dtype) for a in arrays])
        try:
            hash(tuple(options.values()))
        except TypeError:
            return self._new_plan(layouts, wrt, **options)
        return self._cached_plan(layouts, wrt, **options)

    def _new_plan(
        self, layouts: tuple[Layout | None, ...], wrt: tuple[int, ...], /, **options: Any
    ) -> Plan:
        return make_plan(self._signature, self._kernel, layouts, wrt, options)

    def _differentiate(
        self, plan: Plan, arrays: Arrays, upstream: Any, out: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        upstream = self._upstream(plan, upstream)
        clean = _clean(plan, arrays)
        gradients: list[Any] = [None] * len(arrays)
        if out is not None:
            gradients[plan.wrt[0]] = self._out_buffer(plan, arrays, clean, upstream, out)
        else:
            for position in plan.wrt:
                gradients[position] = allocate_like(clean[position])
        value = self._launch(plan, arrays, clean, upstream, gradients)
        if out is None:
            return value, tuple([gradients[position] for position in plan.wrt])
        if gradients[plan.wrt[0]] is not out:
            out[...] = gradients[plan.wrt[0]]
        return value, (out,)

    def _upstream(self, plan: Plan, upstream: Any) -> np.ndarray:
        if upstream is None:
            return _ONE[plan.result_dtype] if plan.reduced else self._upstream(plan, 1.0)
        array = as_array(self.__name__, "upstream", upstream)
        is_float = array.dtype.name in FLOATS or (type(upstream) is int and array.dtype.kind == "i")
        if not is_float or array.shape not in ((), plan.result_shape):
            raise InvalidArgumentError(
                f"{self.__name__}: upstream is {array.dtype.name} with shape {array.shape}, but "
                f"must be floating-point with the result's shape {plan.result_shape}."
            )
        return readable(np.broadcast_to(array, plan.result_shape), plan.result_dtype)

    def _out_buffer(
        self, plan: Plan, arrays: Arrays, clean: Arrays, upstream: np.ndarray, out: Any
    ) -> np.ndarray:
        """Check `out`, and return it or the array that stands in for it during the launch."""
        if len(plan.wrt) > 1:
            raise InvalidArgumentError(
                f"{self.__name__}: out holds one gradient, but wrt asks for {len(plan.wrt)}."
            )
        (position,) = plan.wrt
        inputs = self._named(arrays) | {"upstream": upstream}
        check_out(self.__name__, out, self._names[position], inputs, self._names[0])
        if out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative:
            return out
        if position == 0 and clean[0] is not None and clean[0] is not arrays[0]:
            return clean[0]
        return np.empty(out.shape, plan.dtypes[position])

    def _launch(
        self, plan: Plan, arrays: Arrays, clean: Arrays, upstream: Any, gradients: Arrays
    ) -> Any:
        result = np.empty(plan.result_shape, plan.result_dtype)
        results = (None, result) if plan.reduced else (result, None)
        pointers = self._pack(*map(address, (*clean, upstream, *results, *gradients)))
        if not plan.kernel.run(pointers + plan.scalars):
            raise faults.explain(self._signature, self._named(arrays), plan.options, plan.sizes)
        return result if plan.result_shape else result[()]

    def _named(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return {name: a for name, a in zip(self._names, arrays, strict=True) if a is not None}


_ONE = {np.dtype(name): np.ones((), name) for name in ("float32", "float64")}


def _clean(plan: Plan, arrays: Arrays) -> list[Any]:
    return [
        stand_in if array is None or dtype is None else readable(array, dtype)
        for array, dtype, stand_in in zip(arrays, plan.dtypes, plan.stand_ins, strict=True)
    ]
