"""A result that is not computed until it is seen what the model does with it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Args = tuple[Any, ...]
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow matmul neg getitem setitem len"
# Those that a subclass may fuse. torch.compile cannot read their names.
_FUNCTIONS = (
    ("tanh", torch.tanh),
    ("mul", torch.mul),
    ("mul", torch.Tensor.mul),
    ("cross_entropy", torch.nn.functional.cross_entropy),
)


class Deferred:
    """Stands for `function(*args, **kwargs)`.

    A subclass fuses the operations that it knows. Any other computes the tensor first, so the
    model's own code decides what is worked out, and no copy of it is needed.
    """

    def __init__(self, function: Callable[..., Any], args: Args, kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._tensor = None

    def tensor(self) -> Any:
        if self._tensor is None:
            self._tensor = _computed(self._function, self._args, self._kwargs)
        return self._tensor

    def fused(self, name: str, function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        """Return an operation's result, or None. `name` is a method's, with no underscores."""
        raise NotImplementedError

    def _apply(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = self.fused(name, function, args, kwargs) if self._tensor is None else None
        return _computed(function, args, kwargs) if found is None else found

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Args = (), kwargs: Any = None) -> Any:
        for name, known in _FUNCTIONS:
            for value in args if function is known else ():
                if isinstance(value, Deferred):
                    return value._apply(name, function, *args, **(kwargs or {}))
        return _computed(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(torch.Tensor, name)):
            return functools.partial(self._apply, name, _method(name), self)
        return getattr(self.tensor(), name)


def _computed(function: Callable[..., Any], args: Args, kwargs: dict[str, Any]) -> Any:
    return function(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_plain(item) for item in value])
    return value.tensor() if isinstance(value, Deferred) else value


def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._apply(name, _method(f"__{name}__"), self, *args)


for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _operator(_name))
