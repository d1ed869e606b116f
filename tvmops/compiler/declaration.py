"""An operator as its author states it: a TE body, with what is needed to check and time it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar

from tvmops.compiler import cache
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.library import Kernel
from tvmops.runtime.operator import Operator
from tvmops.runtime.signature import Input, Option, Signature
from tvmops.runtime.variant import Variant

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Workload:
    """A call that the benchmark times, and the speed that it should show.

    `extra` maps an input to its type, or to None for the default, as `--with` does.
    `target` is a speed-up over the fastest peer, and `peer_targets` are speed-ups over named ones.
    `copy_targets` are shares of a copy's bandwidth: where a row fits in a GPU's shared memory, and
    where it does not.
    """

    shape: tuple[int, ...]
    target: float | None = None
    dtype: str = "float32"
    extra: Mapping[str, str | None] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    gradient: bool = True
    device: str = "cpu"
    peer_targets: Mapping[str, float] = field(default_factory=dict)
    copy_targets: tuple[float, float] | None = None


class Declared(Operator[P]):
    """An operator that compiles each variant on first use."""

    def __init__(self, signature: Signature, body: Callable[..., Any]) -> None:
        super().__init__(signature)
        self.__module__ = body.__module__
        self._parts: dict[str, Any] = {"body": body}

    def __reduce__(self) -> str:
        return self.__name__

    def _kernel(self, variant: Variant, gpu: Gpu | None) -> Kernel:
        return cache.cuda_kernel(self, variant, gpu) if gpu else cache.kernel(self, variant)

    def gradient(self, function: F) -> F:
        """Give the gradient in TE: from `upstream` and the parameters, a tensor for each input."""
        return part(self, "gradient")(function)

    def reference(self, function: F) -> F:
        """Give a NumPy function with the same parameters, against which results are checked."""
        return part(self, "reference")(function)

    def samples(self, function: F) -> F:
        """Give a function from a random generator, the axis sizes and a type to valid inputs."""
        return part(self, "samples")(function)


def part(operator: Declared[...], name: str) -> Callable[[F], F]:
    """Return a decorator that attaches a function to an operator under `name`."""

    def attach(function: F) -> F:
        operator._parts[name] = function
        return function

    return attach


def declare(
    *, result: str, **parameters: str | Mapping[str, Any]
) -> Callable[[Callable[P, Any]], Declared[P]]:
    """Make an operator of a TE function.

    Each keyword describes the parameter of its name: a shape string for an input, or the fields
    of an `Input` (with `axes` as a shape string) or an `Option`.
    """

    def decorate(body: Callable[P, Any]) -> Declared[P]:
        inputs, options = [], []
        for name, parameter in inspect.signature(body).parameters.items():
            given = parameters.get(name, {})
            fields: dict[str, Any] = {"axes": given} if isinstance(given, str) else dict(given)
            if "axes" in fields:
                spec = Input(name, tuple(fields.pop("axes").split()), **fields)
                keyword = parameter.kind is parameter.KEYWORD_ONLY
                inputs.append(replace(spec, optional=parameter.default is None, keyword=keyword))
            else:
                fields.setdefault("kind", "int" if type(parameter.default) is int else "float")
                options.append(Option(name, default=parameter.default, **fields))
        doc = inspect.getdoc(body) or ""
        axes = tuple(result.split())
        return Declared(Signature(body.__name__, doc, tuple(inputs), tuple(options), axes), body)

    return decorate
