"""Reads parsed JSON into dataclasses, and checks each value against its field's annotation.

A field that the data lacks takes its default, and one that the class lacks is ignored. So a
format can gain a field, and each version still reads the other's files.
"""

import dataclasses
import functools
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

# None, a bool, a number, a str, or a tuple of these, which JSON holds as a list.
Constant = Annotated[Any, "constant"]
DEEPEST_CONSTANT = 8  # Tuples inside tuples.

_TYPES = {bool: (bool,), int: (int,), float: (int, float), str: (str,), type(None): (type(None),)}


def read(kind: Any, value: Any, name: str) -> Any:
    """Return `value` as a `kind`, or raise ValueError with the name of the field at fault."""
    if kind is Any or type(value) in _TYPES.get(kind, ()):
        return value
    if kind is Constant:
        return _constant(value, name, DEEPEST_CONSTANT)
    origin, members = _parts(kind)
    if origin in (Union, types.UnionType):
        *others, last = sorted(members, key=lambda member: member not in _TYPES)
        plain = any(type(value) in _TYPES[member] for member in others)
        return value if plain else read(last, value, name)
    if origin is Literal and type(value) is str:
        if value not in members:
            raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(members)}")
        return value
    if origin is tuple and type(value) is list:
        kinds = members[:1] * len(value) if members[-1] is ... else members
        if len(kinds) == len(value):
            return tuple([read(k, item, name) for k, item in zip(kinds, value, strict=True)])
    if origin is dict and type(value) is dict:
        return {key: read(members[1], item, name) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and type(value) is dict:
        wanted = (
            f
            for f in dataclasses.fields(kind)
            if f.name in value or f.default is f.default_factory  # It has neither.
        )
        return kind(**{f.name: field(value, f.name, f.type) for f in wanted})
    raise ValueError(f"{name} has the wrong form")


def _constant(value: Any, name: str, depth: int) -> Any:
    if type(value) is list and depth:
        return tuple([_constant(item, name, depth - 1) for item in value])
    if type(value) not in _TYPES:
        raise ValueError(f"{name} has the wrong form")
    return value


def field(data: Any, name: str, kind: Any) -> Any:
    """Return one field of a JSON object."""
    if type(data) is not dict:
        raise ValueError("it has the wrong form")
    if name not in data:
        raise ValueError(f"{name!r} is missing")
    return read(kind, data[name], repr(name))


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)
