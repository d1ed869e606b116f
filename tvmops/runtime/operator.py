"""The callable that users hold: the call, `value_and_grad` and `vjp`."""

from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, Generic, ParamSpec, Self

import numpy as np

from tvmops.errors import CallError, InvalidArgumentError
from tvmops.runtime import faults
from tvmops.runtime.arguments import (
    accept,
    accept_untyped,
    accept_upstream,
    check_out,
    place_of,
    upstream_array,
)
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.library import Kernel
from tvmops.runtime.place import Place
from tvmops.runtime.plan import Plan, make_plan, request
from tvmops.runtime.signature import Signature
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant

P = ParamSpec("P")
Arrays = Sequence[Any]  # One for each input, with None for one that is left out.
Wrt = str | int | tuple[str | int, ...]

# Plans for each operator. A miss costs some tens of microseconds and compiles nothing.
PLANS_KEPT = 256
_UNTYPED = (list, tuple, float, int)


class Operator(Generic[P]):
    """An operator with its gradients. A subclass says where the kernels come from."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._names = tuple(spec.name for spec in signature.inputs)
        self._positional = sum(not spec.keyword for spec in signature.inputs)
        self._plans: dict[Hashable, Plan] = {}
        self.__name__ = self.__qualname__ = signature.name
        self.__doc__ = signature.doc
        self.__signature__ = signature.python

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        raise NotImplementedError

    def _version(self) -> Hashable | None:
        """Return something that changes whenever the kernels may, or None if nothing can tell."""
        return 0

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this method, help() takes an operator for a function and shows its signature.
        return self

    def __repr__(self) -> str:
        return f"<tvmops operator {self.__name__}{self.__signature__}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        place, arrays = self._bind(args, kwargs)
        place.check_untracked(self.__name__, arrays)
        plan = self._plan(place, arrays, (), kwargs)
        return self._value(place, plan, arrays, _clean(place, plan, arrays))

    def value_and_grad(
        self, /, *args: Any, wrt: Wrt = 0, upstream: Any = None, out: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Return the value and its gradient, from one fused pass.

        `wrt` is an input's name or position, or a tuple of these, which gives a tuple of
        gradients. `upstream` is the gradient that arrives at the result, and defaults to ones.
        `out` receives a single gradient. For a loss it may be the first input itself.
        """
        place, arrays = self._bind(args, kwargs)
        upstream, upstream_type = accept_upstream(self.__name__, upstream, place)
        plan = self._plan(place, arrays, self._positions(wrt), kwargs, upstream_type)
        result = place.empty(plan.result_shape, plan.result_dtype)
        gradients = self._differentiate(place, plan, arrays, upstream, result, out)
        return place.result(result), gradients if isinstance(wrt, tuple | list) else gradients[0]

    def vjp(self, /, *args: Any, wrt: Wrt = 0, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the value, and a function from an upstream gradient to the inputs' gradients.

        The function keeps the inputs and nothing else. It may be called many times while they
        are unchanged.
        """
        place, arrays = self._bind(args, kwargs)
        version, positions = self._version(), self._positions(wrt)
        backward = self._plan(place, arrays, positions, kwargs)
        forward = self._plan(place, arrays, (), kwargs)
        clean = _clean(place, forward, arrays)
        value = self._value(place, forward, arrays, clean)
        kept = [None if given is None else ours for given, ours in zip(arrays, clean, strict=True)]

        def pullback(upstream: Any = None) -> Any:
            upstream, upstream_type = accept_upstream(self.__name__, upstream, place)
            # A wider upstream has a kernel of its own, unless the declaration may have changed.
            same = version is not None and version == self._version()
            plan = self._plan(place, kept, positions, kwargs, upstream_type) if same else backward
            gradients = self._differentiate(place, plan, kept, upstream, None, None)
            return gradients if isinstance(wrt, tuple | list) else gradients[0]

        return value, pullback

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Place, Arrays]:
        """Return the arrays' place and the arrays, and leave only the options in `kwargs`."""
        if len(args) > self._positional:
            raise self._call_error(f"at most {self._positional} arguments go by position")
        arrays: list[Any] = []
        for position, spec in enumerate(self._signature.inputs):
            if position >= len(args):
                value = kwargs.pop(spec.name, None)
            elif spec.name in kwargs:
                raise self._call_error(f"{spec.name} is given twice")
            else:
                value = args[position]
            if value is None and not spec.optional:
                raise self._call_error(f"{spec.name} is missing")
            if not arrays:
                place = place_of(self.__name__, value)
            if arrays and isinstance(value, _UNTYPED):
                arrays.append(accept_untyped(self.__name__, spec, value, place, arrays[0]))
            else:
                array = None if value is None else accept(self.__name__, spec.name, value, place)
                arrays.append(array)
        return place, arrays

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

    def _plan(
        self,
        place: Place,
        arrays: Arrays,
        wrt: tuple[int, ...],
        options: dict[str, Any],
        upstream: np.dtype | None = None,
    ) -> Plan:
        layouts = tuple([None if array is None else place.layout(array) for array in arrays])
        version = self._version()
        types = map(type, options.values())  # True == 1, but is no number.
        key = (version, place.gpu, layouts, wrt, upstream, *options.items(), *types)
        try:
            return self._plans[key]
        except KeyError:
            keep = version is not None
        except TypeError:
            keep = False
        asked = request(self._signature, layouts, wrt, options, upstream)
        kernel = self._kernel(asked.variant, asked.extent, place.gpu)
        plan = make_plan(self._signature, asked, kernel)
        if keep:
            if len(self._plans) >= PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _value(self, place: Place, plan: Plan, arrays: Arrays, clean: Arrays) -> Any:
        result = place.empty(plan.result_shape, plan.result_dtype)
        self._launch(place, plan, arrays, clean, (None, 0), result, [None] * len(clean))
        return place.result(result)

    def _differentiate(
        self, place: Place, plan: Plan, arrays: Arrays, upstream: Any, result: Any, out: Any
    ) -> tuple[Any, ...]:
        """Return the gradients, and write the value into `result` unless that is None."""
        stepped = upstream_array(
            self.__name__, upstream, place, plan.result_shape, plan.upstream_dtype
        )
        clean = _clean(place, plan, arrays)
        gradients: list[Any] = [None] * len(arrays)
        if out is None:
            for position in plan.wrt:
                gradients[position] = place.empty(*place.layout(clean[position]))
            self._launch(place, plan, arrays, clean, stepped, result, gradients)
            return tuple([gradients[position] for position in plan.wrt])
        if len(plan.wrt) > 1:
            raise InvalidArgumentError(
                f"{self.__name__}: out holds one gradient, but wrt asks for {len(plan.wrt)}."
            )
        (position,) = plan.wrt
        inputs = self._named(arrays) | {"upstream": stepped[0]}
        is_first = check_out(self.__name__, out, place, self._names[position], inputs)
        shape, dtype = place.layout(clean[position])
        in_place = self._signature.is_loss  # Only their kernels read before they overwrite.
        if place.geometry(out).is_clean(dtype) and (in_place or not is_first):
            gradients[position] = out
        else:  # Our own copy of the first input, if we made one, can take the gradient on its way.
            spare = in_place and position == 0 and clean[0] is not arrays[0]
            gradients[position] = clean[0] if spare else place.empty(shape, dtype)
        self._launch(place, plan, arrays, clean, stepped, result, gradients)
        place.deliver(out, gradients[position])
        return (out,)

    def _launch(
        self,
        place: Place,
        plan: Plan,
        arrays: Arrays,
        clean: Arrays,
        upstream: tuple[Any, int],
        result: Any,
        gradients: Arrays,
    ) -> None:
        results = (None, result) if plan.reduced else (result, None)
        given = (*clean, upstream[0], *results, *gradients)
        words = [0 if array is None else place.address(array) for array in given]
        words.insert(len(clean) + 1, upstream[1])
        if fault := plan.run(place, words):
            raise faults.explain(self._signature, plan, self._named(arrays), fault)

    def _named(self, arrays: Arrays) -> dict[str, Any]:
        return {name: a for name, a in zip(self._names, arrays, strict=True) if a is not None}


def _clean(place: Place, plan: Plan, arrays: Arrays) -> Arrays:
    return [
        stand_in and place.full(*stand_in) if dtype is None else place.readable(array, dtype)
        for array, dtype, stand_in in zip(arrays, plan.dtypes, plan.stand_ins, strict=True)
    ]
