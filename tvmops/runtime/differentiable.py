"""The callable that users hold: the call, `value_and_grad`, `vjp` and `jvp`."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, Generic, ParamSpec, Self

import numpy as np

from tvmops.errors import CallError, InvalidArgumentError, UnsupportedError
from tvmops.runtime.arguments import accept, accept_untyped, backend_of
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import ArrayBackend, Layout, Layouts
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.derived import Step, Tangent
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.libraries import library_of
from tvmops.runtime.plan import check_differentiable
from tvmops.runtime.signature import Input, Signature

P = ParamSpec("P")
Arrays = Sequence[Any]  # One for each input, with None for one that is left out.
Options = dict[str, Any]
Positions = tuple[int, ...]
Wrt = str | int | tuple[str | int, ...]
# From the inputs followed by the residuals, and an upstream, to the gradients. It keeps no array,
# so that autograd can.
Backward = Callable[[Arrays, Any], tuple[Any, ...]]

# Dynamo can pass an object's identity to a function that it does not trace, but not the object.
BY_IDENTITY: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_TE_MODULES = ("tvm.te.", "tvm.tirx.", "tvm.ir.")
_UNTYPED = (list, tuple, float, int)


class Differentiable(Generic[P]):
    """A function of arrays with its gradients. A subclass computes them."""

    def __init__(self, signature: Signature) -> None:
        BY_IDENTITY[id(self)] = self
        self._signature = signature
        self._leader = signature.inputs.index(signature.leader)
        self._names = tuple(spec.name for spec in signature.inputs)
        self._positional = sum(not spec.keyword for spec in signature.inputs)
        needed = max(i + 1 for i, spec in enumerate(signature.inputs) if not spec.optional)
        self._plain_types = (np.ndarray,) * needed if needed <= self._positional else None
        self._left_out = (None,) * (len(self._names) - needed)
        self.__name__ = self.__qualname__ = signature.name
        self.__doc__ = signature.doc
        self.__signature__ = signature.python

    def _evaluate(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, out: Any = None
    ) -> Any:
        raise NotImplementedError

    def _value_and_grad(
        self,
        backend: ArrayBackend,
        arrays: Arrays,
        options: Options,
        wrt: Positions,
        upstream: Any,
        out: Any,
    ) -> tuple[Any, tuple[Any, ...]]:
        raise NotImplementedError

    def _gradients(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions, upstream: Any
    ) -> tuple[Any, ...]:
        raise NotImplementedError

    def _forward(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, Arrays, Backward]:
        """Return the value, the residuals and the backward pass."""
        raise NotImplementedError

    def _result_layouts(
        self, gpu: Callable[[], Gpu | None], layouts: Layouts, options: Options, wrt: Positions
    ) -> tuple[list[Layout], bool]:
        """Check a call without its data. Describe the results, and tell whether they are a tuple.

        Sizes may be symbolic.
        """
        raise NotImplementedError

    def _composed(self, tensors: Arrays, options: Options, head: Arrays = ()) -> Any:
        """Return the TE tensors of a call inside another operator's body.

        With `head`, a matrix and a bias, the first input goes through that linear layer first.
        """
        raise UnsupportedError(
            f"{self.__name__}: a bundle holds no declaration, so its operator cannot be called "
            "inside a body. Call the operator that it was built from."
        )

    def _derive(self, step: Step) -> "Differentiable[...]":
        """Return the operator that forward mode or batching makes of this one."""
        raise NotImplementedError

    def _as_one_kernel(self) -> "Differentiable[...]":
        """Return an operator that computes the same with no Python between its steps."""
        return self

    def _declare(self, signature: Signature, body: Callable[..., Any]) -> "Differentiable[...]":
        """Return an operator whose body may call this one."""
        raise UnsupportedError(
            f"{signature.name}: a bundle has only its value and gradients, outside JAX. For more, "
            f"call tvmops.{signature.name}."
        )

    def _always_mapped(self, arrays: Arrays) -> Positions:
        """Return the inputs that get a mapped call's batch, even if all its points share them."""
        return ()

    def _tangent_inputs(
        self, arrays: Arrays, tangents: Mapping[int, Any], zeros_like: Callable[[Any], Any]
    ) -> Arrays:
        """Return the inputs of the operator of the `Tangent`."""
        specs = self._signature.inputs
        for name in (specs[place].name for place in tangents if not specs[place].differentiable):
            raise UnsupportedError(f"{self.__name__}: {name} has no gradient, and so no tangent.")
        return [*arrays, *(tangents.get(n) for n, spec in enumerate(specs) if spec.differentiable)]

    def _fingerprint(self) -> Hashable:
        """Return something that changes when the function that is computed does."""
        return 0

    def _check_unchanged(self, fingerprint: Hashable) -> None:
        """A kernel that is made after the call, such as a derivative's, must be of the same."""
        if self._fingerprint() != fingerprint:
            raise UnsupportedError(
                f"{self.__name__}: a value that the function reads has changed since it was "
                "called, as a loop's variable does. Pass that value as an argument."
            )

    def cache_key(self) -> str:
        """Tell this operator from others of its name, in any process. A built-in needs no mark."""
        return ""

    def _may_return_tuple(self) -> bool:
        return False

    def _autocast(self) -> Positions:
        """Return the inputs of a matrix product, which PyTorch's autocast narrows."""
        return ()

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this method, help() takes an operator for a function and shows its signature.
        return self

    def __repr__(self) -> str:
        return f"<tvmops operator {self.__name__}{self.__signature__}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if library := library_of(args[0] if args else kwargs.get(self._names[0])):
            return library.call(self, args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else kwargs.get(self._names[0])
        if type(first) is not np.ndarray and type(first).__module__.startswith(_TE_MODULES):
            return self._composed(self._inputs(args, kwargs), kwargs)
        out = kwargs.pop("out", None)
        return self._evaluate(*self._bind(args, kwargs), kwargs, out)

    def value_and_grad(
        self, /, *args: Any, wrt: Wrt = 0, upstream: Any = None, out: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Return the value and its gradient, from one fused pass.

        `wrt` is an input's name or position, or a tuple of these, which gives a tuple of
        gradients. `upstream` is the gradient that arrives at the result, and defaults to ones.
        For a tuple of results it is a tuple, with None for 0.
        `out` receives a single gradient. For a loss it may be the first input itself.
        """
        if graphs := tracer(args[0] if args else kwargs.get(self._names[0]), args, kwargs):
            return graphs.value_and_grad(self, args, kwargs, wrt, upstream, out)
        backend, arrays = self._bind(args, kwargs)
        positions = self._positions(wrt)
        if out is not None and len(positions) > 1:
            raise InvalidArgumentError(
                f"{self.__name__}: out holds one gradient, but wrt asks for {len(positions)}."
            )
        value, gradients = self._value_and_grad(backend, arrays, kwargs, positions, upstream, out)
        return value, gradients if isinstance(wrt, tuple | list) else gradients[0]

    def vjp(self, /, *args: Any, wrt: Wrt = 0, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        """Return the value, and a function from an upstream gradient to the inputs' gradients.

        The function keeps the inputs, and may be called many times while they are unchanged.
        """
        if graphs := tracer(args[0] if args else kwargs.get(self._names[0]), args, kwargs):
            return graphs.vjp(self, args, kwargs, wrt)
        backend, arrays = self._bind(args, kwargs)
        arrays = self._kept(backend, arrays, kwargs)
        value, residuals, backward = self._forward(backend, arrays, kwargs, self._positions(wrt))

        def pullback(upstream: Any = None) -> Any:
            backend.check_untraced(self.__name__)
            gradients = backward([*arrays, *residuals], upstream)
            return gradients if isinstance(wrt, tuple | list) else gradients[0]

        return value, pullback

    def jvp(self, /, *args: Any, tangent: Any, wrt: Wrt = 0, **kwargs: Any) -> tuple[Any, Any]:
        """Return the value, and its derivative in the direction of `tangent`.

        `wrt` is as for `value_and_grad`. For a tuple, `tangent` is one too. Each has its input's
        shape, or is None for 0. A result that holds no floats has a tangent of None.
        """
        name, positions, given = self.__name__, self._positions(wrt), {}
        items = tangent if isinstance(wrt, tuple | list) else (tangent,)
        if not isinstance(items, tuple | list) or len(items) != len(positions):
            raise InvalidArgumentError(
                f"{name}: wrt is a tuple of {len(positions)}, so tangent must be one too."
            )
        library = library_of(args[0] if args else kwargs.get(self._names[0]))
        if library and (own := library.forward_mode()):
            return own(self, args, kwargs, dict(zip(positions, items, strict=True)))
        backend, arrays = self._bind(args, kwargs)
        backend.check_untraced(name)
        types = {n: backend.layout(array)[1].name for n, array in self._named(arrays).items()}
        for position, item in zip(positions, items, strict=True):
            spec, array = self._signature.inputs[position], arrays[position]
            check_differentiable(self._signature, spec, types)
            if item is None:
                continue
            if isinstance(item, _UNTYPED):
                item = accept_untyped(name, Input("tangent", ()), item, backend, [array])
            given[position] = accept(name, "tangent", item, backend)
            (shape, dtype), needed = backend.layout(given[position]), backend.layout(array)[0]
            if shape != needed or dtype.name not in FLOATS:
                raise InvalidArgumentError(
                    f"{name}: the tangent of {spec.name} is {dtype.name} with shape {shape}, but "
                    f"must be floating-point with shape {needed}."
                )

        def zeros_like(array: Any) -> Any:
            shape, dtype = backend.layout(array)
            return backend.full(shape, 0.0, dtype)

        value = self._evaluate(backend, arrays, kwargs)
        inputs = self._tangent_inputs(arrays, given, zeros_like)
        moved = self._derive(Tangent())._evaluate(backend, inputs, kwargs)
        found = [t if backend.layout(t)[1].name in FLOATS else None for t in as_tuple(moved)]
        return value, tuple(found) if isinstance(value, tuple) else found[0]

    def _kept(self, backend: ArrayBackend, arrays: Arrays, options: Options) -> Arrays:
        """Return the inputs in the form in which a pullback keeps them."""
        return arrays

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ArrayBackend, Arrays]:
        """Return the arrays' backend and the arrays, and leave only the options in `kwargs`."""
        if self._is_plain(args, kwargs):
            return HOST, (*args, *self._left_out)
        values = self._inputs(args, kwargs)
        name, backend = self.__name__, backend_of(self.__name__, values[0])
        specs, arrays = self._signature.inputs, list(values)
        # Numbers and lists come last, since they take their type from the arrays.
        untyped = [i for i in range(1, len(values)) if isinstance(values[i], _UNTYPED)]
        for position, value in enumerate(values):
            if value is not None and position not in untyped:
                arrays[position] = accept(name, specs[position].name, value, backend)
        for position in untyped:
            typed = (arrays[i] for i in (self._leader, *range(len(values))) if i not in untyped)
            others = [array for array in typed if array is not None]
            if self._leader in untyped and position > self._leader:
                others.insert(0, arrays[self._leader])
            arrays[position] = accept_untyped(
                name, specs[position], values[position], backend, others
            )
        return backend, arrays

    def _is_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tell whether this is the usual call: NumPy arrays by position, and no other input."""
        types = tuple(map(type, args))
        return types == self._plain_types and kwargs.keys().isdisjoint(self._names)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return what is given for each input, and take it out of `kwargs`."""
        if len(args) > self._positional:
            raise self._call_error(f"at most {self._positional} arguments go by position")
        values = []
        for position, spec in enumerate(self._signature.inputs):
            if position >= len(args):
                values.append(kwargs.pop(spec.name, None))
            elif spec.name in kwargs:
                raise self._call_error(f"{spec.name} is given twice")
            else:
                values.append(args[position])
            if values[-1] is None and not spec.optional:
                raise self._call_error(f"{spec.name} is missing")
        return values

    def _named(self, arrays: Arrays) -> dict[str, Any]:
        return {name: a for name, a in zip(self._names, arrays, strict=True) if a is not None}

    def _call_error(self, problem: str) -> CallError:
        name = self.__name__
        return CallError(f"{name}: {problem}. The call is {name}{self.__signature__}.")

    def _positions(self, wrt: Any) -> Positions:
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


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a call's results, or their upstreams, whether there is one or a tuple of them."""
    return value if isinstance(value, tuple) else (value,)


def tracer(first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what puts a call into an array library's graph, if one is being traced."""
    library = library_of(first)
    return library.tracer((*args, *kwargs.values())) if library else None
