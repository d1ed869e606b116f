"""Reads a declaration's signature from its Python function and its shape strings."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arrays import MOST_AXES
from tvmops.runtime.coherence import is_axis
from tvmops.runtime.options import checked
from tvmops.runtime.signature import Input, Option, Signature

T = TypeVar("T")
_STATIC = "tvmops.Static"
# Marks an option that is a Python value in the body. To a type checker it is the plain type.
Static: TypeAlias = Annotated[T, _STATIC]

_RESERVED = ("wrt", "upstream", "out")
_KINDS = ("float", "int", "bool", "str")
_EXAMPLE = 'as in x="*rows cols" or labels="int *rows"'


def signature_of(body: Callable[..., Any], described: Mapping[str, Any]) -> Signature:
    """Describe each parameter by a shape string, or a built-in's by `Input` or `Option` fields."""
    name, parameters = body.__name__, inspect.signature(body).parameters

    def refuse(problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{name}: {problem}.")

    if not name.isidentifier():
        raise refuse("an operator needs a name. Declare it with def")
    for unknown in sorted(described.keys() - parameters.keys()):
        raise refuse(
            f"there is a shape string for {unknown}, but the parameters are {', '.join(parameters)}"
        )
    inputs, options = [], []
    for parameter in parameters.values():
        given, keyword = described.get(parameter.name, {}), parameter.kind is parameter.KEYWORD_ONLY
        fields: dict[str, Any] = {"axes": given} if isinstance(given, str) else dict(given)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise refuse(f"it takes {parameter}, but each parameter needs a name of its own")
        if parameter.name in _RESERVED:
            raise refuse(f"value_and_grad has its own {parameter.name}. Rename that parameter")
        if "axes" in fields:
            if parameter.default is not None and parameter.default is not parameter.empty:
                raise refuse(f"{parameter.name} is an array, so its default can only be None")
            fields = _parsed(name, parameter.name, fields.pop("axes")) | fields
            optional = parameter.default is None
            inputs.append(Input(parameter.name, **fields, optional=optional, keyword=keyword))
        elif keyword:
            options.append(_option(body, parameter, fields))
        else:
            raise refuse(
                f"{parameter.name} has no shape string. Give an array one, {_EXAMPLE}, and put a "
                "number after a * among the parameters"
            )
    _check_inputs(name, inputs)
    return Signature(name, inspect.getdoc(body) or "", tuple(inputs), tuple(options))


def check_gradient(signature: Signature, function: Callable[..., Any]) -> None:
    """Raise unless a gradient written by hand takes `upstream`, and then the parameters."""
    arrays = ["upstream", *(spec.name for spec in signature.inputs if not spec.keyword)]
    keywords = {name: name for name in signature.python.parameters if name not in arrays}
    try:
        bound = inspect.signature(function).bind(*arrays, **keywords).arguments
    except TypeError:
        bound = None
    # An array may go by another name, but not by that of another array.
    if bound is None or any(name in arrays and name != given for name, given in bound.items()):
        expected = ", ".join([*arrays, *["*"] * bool(keywords), *keywords])
        raise InvalidArgumentError(
            f"{signature.name}: its gradient function must take ({expected}), in that order."
        )


def _parsed(operator: str, name: str, text: str) -> dict[str, Any]:
    words = text.split()
    kind = words.pop(0) if words[:1] in (["int"], ["bool"]) else "float"
    if len(words) > MOST_AXES:
        raise InvalidArgumentError(
            f"{operator}: the shape string of {name} has {len(words)} axes, but an array may have "
            f"at most {MOST_AXES}."
        )
    for word in words:
        if not is_axis(word) or word.lstrip("*") in _KINDS:
            raise InvalidArgumentError(
                f"{operator}: the shape string of {name} is {text!r}, but {word!r} is not an axis. "
                f"Write names or sizes with spaces between them, {_EXAMPLE}."
            )
    if sum(word.startswith("*") for word in words) > 1:
        raise InvalidArgumentError(
            f"{operator}: the shape string of {name} is {text!r}, but only one axis may have a *."
        )
    return {"axes": tuple(words), "kind": kind}


def _check_inputs(operator: str, inputs: list[Input]) -> None:
    if not any(spec.kind == "float" and not spec.optional for spec in inputs) or inputs[0].optional:
        raise InvalidArgumentError(
            f"{operator}: it needs an input of floats, which sets the type of its arithmetic. That "
            f"one and the first may not be optional. Give each array a shape string, {_EXAMPLE}."
        )
    axes = {axis for spec in inputs for axis in spec.axes}
    for axis in sorted(axis for axis in axes if f"*{axis}" in axes):
        raise InvalidArgumentError(
            f"{operator}: the shape strings have both {axis} and *{axis}. Write it the same way "
            "in each."
        )


def _option(body: Any, parameter: inspect.Parameter, fields: dict[str, Any]) -> Option:
    name, required = parameter.name, parameter.default is parameter.empty
    default = None if required else parameter.default
    default = default.item() if isinstance(default, np.generic) else default
    annotation = _evaluated(body, parameter.annotation)
    kinds, choices = _annotated(body, annotation)
    static = _STATIC in kinds
    kinds = [k for k in kinds if k != _STATIC]
    optional = "NoneType" in kinds or (default is None and not required)
    kinds = [k for k in kinds if k != "NoneType"] or [
        type(0.0 if default is None else default).__name__
    ]
    kind: Any = "float" if set(kinds) == {"int", "float"} else kinds[0]
    if kind not in (*_KINDS, *["tuple"] * static) or (
        len(set(kinds)) > 1 and set(kinds) != {"int", "float"}
    ):
        raise InvalidArgumentError(
            f"{body.__name__}: the option {name} has the type {' or '.join(kinds)}, but must be a "
            f"float, an int, a bool, a str or a tvmops.Static[tuple]. For an array,"
            f" give a shape string, {_EXAMPLE}."
        )
    option = Option(name, kind, optional=optional, required=required, choices=choices)
    if static and kind not in ("bool", "str"):
        option = replace(option, static=True, items=_items(annotation))
    option = replace(option, **fields)
    return option if required else replace(option, default=checked(body.__name__, option, default))


def _evaluated(body: Any, annotation: Any) -> Any:
    if isinstance(annotation, str):
        with contextlib.suppress(Exception):
            return eval(annotation, {"Literal": Literal, "Static": Static, **body.__globals__})
    return annotation


def _items(annotation: Any) -> tuple[Any, ...]:
    """Return the kinds of the items of the tuple in an annotation, if they are all plain."""
    if get_origin(annotation) is not tuple:
        return next(filter(None, map(_items, get_args(annotation))), ())
    kinds = ["..." if a is ... else getattr(a, "__name__", "") for a in get_args(annotation)]
    return tuple(kinds) if set(kinds) <= {*_KINDS, "..."} else ()


def _annotated(body: Any, annotation: Any) -> tuple[list[str], tuple[str, ...]]:
    """Return the names of the types that an annotation allows, and the strings of a Literal."""
    if isinstance(annotation := _evaluated(body, annotation), str):
        return [annotation], ()
    if get_origin(annotation) is Annotated:
        plain, *marks = get_args(annotation)
        kinds, choices = _annotated(body, Any if plain is T else plain)
        return [*kinds, *(mark for mark in marks if mark is _STATIC)], choices
    if tuple in (annotation, get_origin(annotation)):
        return ["tuple"], ()
    if annotation in (inspect.Parameter.empty, Any):
        return [], ()
    if get_origin(annotation) is Literal:
        values = get_args(annotation)
        return [type(v).__name__ for v in values], tuple(v for v in values if isinstance(v, str))
    if type(None) in (members := get_args(annotation)) or set(members) == {int, float}:
        found = [_annotated(body, member) for member in members]
        return [k for kinds, _ in found for k in kinds], tuple(c for _, cs in found for c in cs)
    return [getattr(annotation, "__name__", str(annotation))], ()
