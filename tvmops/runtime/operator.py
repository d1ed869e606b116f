"""The callable that users hold: the call, `value_and_grad` and `vjp`."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Generic, ParamSpec, Self

from tvmops.errors import CallError, InvalidArgumentError
from tvmops.runtime import faults
from tvmops.runtime.arguments import accept, check_out, place_of, upstream_array
from tvmops.runtime.arrays import typed_if_empty
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.library import Kernel
from tvmops.runtime.place import Place
from tvmops.runtime.plan import Layout, Plan, make_plan
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant

P = ParamSpec("P")
Arrays = Sequence[Any]  # One for each input, with None for one that is left out.
Wrt = str | int | tuple[str | int, ...]

# Recent plans for each operator. A miss costs some tens of microseconds and compiles nothing.
PLANS_KEPT = 64


class Operator(Generic[P]):
    """An operator with its gradients. A subclass says where the kernels come from."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._names = tuple(spec.name for spec in signature.inputs)
        self._positional = sum(not spec.keyword for spec in signature.inputs)
        self._cached_plan = functools.lru_cache(PLANS_KEPT, typed=True)(self._new_plan)
        self.__name__ = self.__qualname__ = signature.name
        self.__doc__ = signature.doc
        self.__signature__ = signature.python()

    def _kernel(self, variant: Variant, gpu: Gpu | None) -> Kernel:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this method, help() takes an operator for a function and shows its signature.
        return self

    def __repr__(self) -> str:
        return f"<tvmops operator {self.__name__}{self.__signature__}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        place, arrays = self._bind(args, kwargs)
        place.check_untracked(self.__name__, arrays)
        plan = self._plan(place, arrays, (), kwargs)
        return self._launch(place, plan, arrays, _clean(place, plan, arrays))

    def value_and_grad(
        self, /, *args: Any, wrt: Wrt = 0, upstream: Any = None, out: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Return the value and its gradient, from one fused pass.

        `wrt` is an input's name or position, or a tuple of these, which gives a tuple of
        gradients. `upstream` is the gradient that arrives at the result, and defaults to ones.
        `out` receives a single gradient. For a loss it may be the first input itself.
        """
        place, arrays = self._bind(args, kwargs)
        plan = self._plan(place, arrays, self._positions(wrt), kwargs)
        value, gradients = self._differentiate(place, plan, arrays, upstream, out)
        return value, gradients if isinstance(wrt, tuple | list) else gradients[0]

    def vjp(self, /, *args: Any, wrt: Wrt = 0, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the value, and a function from an upstream gradient to the inputs' gradients.

        The function keeps the inputs and nothing else. It may be called many times while they
        are unchanged.
        """
        place, arrays = self._bind(args, kwargs)
        backward = self._plan(place, arrays, self._positions(wrt), kwargs)
        forward = self._plan(place, arrays, (), kwargs)
        clean = _clean(place, forward, arrays)
        value = self._launch(place, forward, arrays, clean)
        kept = [None if given is None else ours for given, ours in zip(arrays, clean, strict=True)]

        def pullback(upstream: Any = None) -> Any:
            gradients = self._differentiate(place, backward, kept, upstream, None)[1]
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
            array = None if value is None else accept(self.__name__, spec.name, value, place)
            if spec.kind != "float" and isinstance(value, list | tuple):
                array = typed_if_empty(array, arrays[0])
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
        self, place: Place, arrays: Arrays, wrt: tuple[int, ...], options: dict[str, Any]
    ) -> Plan:
        layouts = tuple([None if array is None else place.layout(array) for array in arrays])
        try:
            hash(tuple(options.values()))
        except TypeError:
            return self._new_plan(place.gpu, layouts, wrt, **options)
        return self._cached_plan(place.gpu, layouts, wrt, **options)

    def _new_plan(
        self,
        gpu: Gpu | None,
        layouts: tuple[Layout | None, ...],
        wrt: tuple[int, ...],
        /,
        **options: Any,
    ) -> Plan:
        return make_plan(
            self._signature, lambda variant: self._kernel(variant, gpu), layouts, wrt, options
        )

    def _differentiate(
        self, place: Place, plan: Plan, arrays: Arrays, upstream: Any, out: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        upstream = upstream_array(
            self.__name__, upstream, place, plan.result_shape, plan.result_dtype
        )
        clean = _clean(place, plan, arrays)
        gradients: list[Any] = [None] * len(arrays)
        if out is None:
            for position in plan.wrt:
                gradients[position] = place.empty(*place.layout(clean[position]))
            value = self._launch(place, plan, arrays, clean, upstream, gradients)
            return value, tuple([gradients[position] for position in plan.wrt])
        if len(plan.wrt) > 1:
            raise InvalidArgumentError(
                f"{self.__name__}: out holds one gradient, but wrt asks for {len(plan.wrt)}."
            )
        (position,) = plan.wrt
        check_out(
            self.__name__,
            out,
            place,
            self._names[position],
            self._named(arrays) | {"upstream": upstream},
        )
        shape, dtype = place.layout(clean[position])
        if place.geometry(out).is_clean(dtype):
            gradients[position] = out
        else:  # Our own copy of the first input, if we made one, can take the gradient on its way.
            spare = position == 0 and clean[0] is not arrays[0]
            gradients[position] = clean[0] if spare else place.empty(shape, dtype)
        value = self._launch(place, plan, arrays, clean, upstream, gradients)
        place.deliver(out, gradients[position])
        return value, (out,)

    def _launch(
        self,
        place: Place,
        plan: Plan,
        arrays: Arrays,
        clean: Arrays,
        upstream: Any = None,
        gradients: Arrays = (),
    ) -> Any:
        result = place.empty(plan.result_shape, plan.result_dtype)
        results = (None, result) if plan.reduced else (result, None)
        given = (*clean, upstream, *results, *(gradients or [None] * len(clean)))
        if not plan.run(place, [0 if array is None else place.address(array) for array in given]):
            raise faults.explain(self._signature, self._named(arrays), plan.options, plan.sizes)
        return place.result(result)

    def _named(self, arrays: Arrays) -> dict[str, Any]:
        return {name: a for name, a in zip(self._names, arrays, strict=True) if a is not None}


def _clean(place: Place, plan: Plan, arrays: Arrays) -> Arrays:
    return [
        stand_in and place.full(*stand_in) if dtype is None else place.readable(array, dtype)
        for array, dtype, stand_in in zip(arrays, plan.dtypes, plan.stand_ins, strict=True)
    ]
