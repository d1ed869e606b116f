"""Gives an operator, `transform`, or a forward and a backward function one interface."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.gradients.inputs import CheckedInput, from_tensor, is_float, make_input, select
from tvmops.check.gradients.settings import invalid
from tvmops.check.oracles import InterpretedOracle
from tvmops.check.unrounded import Unrounded
from tvmops.errors import UnavailableError
from tvmops.frontend.declaration import UserOperator
from tvmops.runtime.advice import without_conversion
from tvmops.runtime.differentiable import Differentiable, as_tuple


@dataclass(frozen=True)
class CheckedFunction:
    """A function of `inputs`, at whatever values they hold when it is called."""

    name: str
    inputs: Sequence[CheckedInput]  # Those to check.
    forward: Callable[[], Any]
    backward: Callable[[Any], Sequence[Any]]  # From an upstream to a gradient, or None, for each.


def make_subject(forward: Any, args: Any, kwargs: Any, backward: Any, wrt: Any) -> CheckedFunction:
    if not isinstance(args, tuple | list):
        raise invalid(
            f"args is of type {type(args).__name__}, but must be a tuple of the arguments. "
            "For one argument, write (x,)"
        )
    kwargs = {} if kwargs is None else kwargs
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise invalid("kwargs must be a dict from names to keyword arguments, or None")
    if not callable(forward):
        raise invalid(f"forward is of type {type(forward).__name__}, but must be a function")
    if callable(backward):
        return _of_functions(forward, backward, args, kwargs, wrt)
    if backward is not None:
        raise invalid(f"backward is of type {type(backward).__name__}, but must be a function")
    if isinstance(forward, Differentiable):
        return _of_operator(forward, args, kwargs, wrt)
    if hasattr(forward, "_operator"):
        if len(args) < 2 or not callable(args[0]):
            raise invalid("args for transform must be a function and then its arrays")
        operator = forward._operator(args[0], len(args) - 1)
        function = CheckedInput("the function", -1, args[0], "is not an array")
        return _of_operator(operator, args[1:], kwargs, wrt, before=[function])
    raise invalid(
        f"{_name_of(forward)} is not a tvmops operator, so its gradient must be given as "
        "backward(upstream, *args)"
    )


def _of_operator(
    operator: Differentiable,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wrt: Any,
    before: Sequence[CheckedInput] = (),
) -> CheckedFunction:
    """An operator never changes its inputs, so each call reads the same arrays."""
    ours, keywords, inputs = list(args), dict(kwargs), []
    for position, spec in enumerate(operator._signature.inputs):
        by_position = position < len(args) and not spec.keyword
        value = args[position] if by_position else kwargs.get(spec.name)
        if value is None:
            continue
        value = from_tensor(spec.name, value)  # Labels too, or they would be left in PyTorch.
        given = make_input(spec.name, position, value, differentiable=spec.differentiable)
        inputs.append(given)
        if by_position:
            ours[position] = given.value
        else:
            keywords[spec.name] = given.value
    chosen = select(inputs, wrt, [[*before, *inputs[: len(args)]], inputs])
    names = tuple(given.name for given in chosen)
    if isinstance(operator, UserOperator) and any(
        map(_is_narrow, as_tuple(operator(*ours, **keywords)))
    ):
        operator = Unrounded(operator)  # Differences of a result in fewer bits would be noise.
    forward: Callable[[], Any] = functools.partial(operator, *ours, **keywords)
    if isinstance(operator, UserOperator) and not operator._signature.broadcasts:
        arrays = {given.name: given.value for given in inputs}
        options = {name: value for name, value in keywords.items() if name not in operator._names}
        forward = InterpretedOracle(operator).holding_constant(arrays, options) or forward

    def backward(upstream: Any) -> Sequence[Any]:
        return operator.value_and_grad(*ours, wrt=names, upstream=upstream, **keywords)[1]

    return CheckedFunction(operator.__name__, chosen, forward, backward)


def _is_narrow(result: Any) -> bool:
    return is_float(result) and result.itemsize < 8


def lacks_float64(error: UnavailableError) -> UnavailableError:
    return UnavailableError(
        "check_grad: the check runs in float64, whatever the inputs' type. "
        + without_conversion(str(error))
    )


def _of_functions(
    forward: Any, backward: Any, args: Sequence[Any], kwargs: Mapping[str, Any], wrt: Any
) -> CheckedFunction:
    """These may write to their arguments, so each call gets fresh copies."""
    names = _positional_names(forward, len(args))
    inputs = [make_input(names[position], position, value) for position, value in enumerate(args)]
    if wrt is None:
        inputs = [
            dataclasses.replace(given, may_lack_gradient=type(value) is float)
            for given, value in zip(inputs, args, strict=True)
        ]
    chosen = select(inputs, wrt, [inputs])
    keywords = {
        name: make_input(name, -1, value).value if isinstance(value, np.ndarray) else value
        for name, value in kwargs.items()
    }
    shared = _accepted(backward, list(keywords))
    try:
        inspect.signature(backward).bind(None, *args, **dict.fromkeys(shared))
    except TypeError:
        expected = ", ".join(["upstream", *names[: len(args)]])
        raise invalid(f"backward must take ({expected})") from None
    except ValueError:  # It has no signature to read.
        pass

    def fresh() -> list[Any]:
        return [
            given.value[()] if np.isscalar(value) and not given.refusal else _copy(given.value)
            for given, value in zip(inputs, args, strict=True)
        ]

    def call_forward() -> Any:
        return forward(*fresh(), **{name: _copy(value) for name, value in keywords.items()})

    def call_backward(upstream: Any) -> Sequence[Any]:
        found = backward(upstream, *fresh(), **{name: _copy(keywords[name]) for name in shared})
        found = list(found) if isinstance(found, tuple | list) else [found]
        if len(found) > len(args):
            raise invalid(
                f"backward returned {len(found)} gradients, but must return one, or None, for "
                f"each argument, and args holds {len(args)}"
            )
        found += [None] * (len(args) - len(found))
        return [_copy(found[given.position]) for given in chosen]

    return CheckedFunction(_name_of(forward), chosen, call_forward, call_backward)


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return copy.copy(value) if hasattr(value, "__array__") else value


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "forward"


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # NumPy's own functions may have no signature.
        return []


def _positional_names(function: Any, count: int) -> list[str]:
    names = [p.name for p in _parameters(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"args[{position}]" for position in range(len(names), count)]


def _accepted(function: Any, names: list[str]) -> list[str]:
    parameters = _parameters(function)
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return names
    return [p.name for p in parameters if p.name in names]
