"""An operator as its author states it: a TE body, with what is needed to check and time it."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from tvmops import forks
from tvmops.artifacts import cache, logs, lookup
from tvmops.codegen.jobs import Source, Traced
from tvmops.codegen.toolchain import import_tvm
from tvmops.errors import Error, InvalidArgumentError, UnsupportedError
from tvmops.frontend.parameters import check_gradient, signature_of
from tvmops.frontend.snapshot import snapshot
from tvmops.ir.program import Program
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.derived import Step
from tvmops.runtime.differentiable import Arrays, Options
from tvmops.runtime.library import Kernel
from tvmops.runtime.operator import Operator
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.signature import Signature
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant, plain_variant

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


class Declared(Operator[P]):
    """An operator that compiles each variant on first use. A built-in's is found by its name."""

    _sealed = False  # A built-in's kernels are cached under its name, so nobody may change it.

    def __init__(self, signature: Signature, body: Callable[..., Any]) -> None:
        super().__init__(signature)
        self.__module__ = getattr(body, "__module__", __name__)
        self._parts: dict[str, Any] = {"body": body}
        self._derived: dict[Step, tuple[Any, ...]] = {}  # Each one's signature, and what it keeps.

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        source = self._source(variant, waits=gpu is None)
        target = gpu.target if gpu else runnable_levels()[0]
        record = lookup.best(self.__name__, self._identity, target, variant, extent, logs.folders())
        variant = replace(variant, tuning=record.tuning) if record else variant
        return cache.cuda_kernel(source, variant, gpu) if gpu else cache.kernel(source, variant)

    def _source(self, variant: Variant, waits: bool) -> Source:
        """Return what a variant is compiled from, in a form that another process can take."""
        return self

    def _traced_spec(self, variant: Variant, waits: bool) -> CallSpec | None:
        return None

    def _identity(self, variant: Variant) -> str:
        """Name the declaration as it is now. A tuning record made for another is not used."""
        return lookup.BUILT_IN

    @forks.held_off()
    def _program(self, variant: Variant, waits: bool = True) -> Program:
        import_tvm()
        from tvmops.frontend.lowering import program

        return program(self._signature, self._parts, variant, waits)

    def _composed(self, tensors: Arrays, options: Options, head: Arrays = ()) -> Any:
        from tvmops.frontend import compose

        first = compose.linear(tensors[0], *head) if head else tensors[0]
        return compose.called(self._signature, self._parts, [first, *tensors[1:]], options)

    def _derive(self, step: Step) -> Operator[...]:
        return Derived(self, step)

    def _declare(self, signature: Signature, body: Callable[..., Any]) -> Operator[...]:
        return Around(signature, body, self)

    def gradient(self, function: F) -> F:
        """Give the gradient by hand, in place of the derived one.

        The function takes `upstream` and then the operator's own parameters, and returns a dict
        from each input's name to a TE tensor.
        """
        check_gradient(self._signature, function)
        return part(self, "gradient")(function)

    def reference(self, function: F) -> F:
        """Give a NumPy function with the same parameters, against which results are checked."""
        return part(self, "reference")(function)

    def samples(self, function: F) -> F:
        """Give a function from a random generator, the axis sizes and a type to valid inputs."""
        return part(self, "samples")(function)

    def peer(self, library: str) -> Callable[[F], F]:
        """Give the operator as written in "torch", "jax" or "numpy", for `tvmops bench` to time.

        The function takes the library's module, and then the operator's own parameters.
        """
        if library not in ("torch", "jax", "numpy"):
            raise InvalidArgumentError(
                f'{self.__name__}: a peer is {library!r}, but must be "torch", "jax" or "numpy".'
            )
        return part(self, library)


class UserOperator(Declared[P]):
    """An operator whose kernels are found by the structure of its trace, so that none is stale."""

    _found_by: tuple[Any, ...] | None = None  # How another process finds it, if not by importing.

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._found_by or super().__reduce__()

    def _version(self) -> Hashable | None:
        return snapshot(self._parts["body"], self._parts.get("gradient"))

    def _fingerprint(self) -> Hashable:
        return self._version() or self.cache_key()

    def cache_key(self) -> str:
        signature = self._signature
        plain = plain_variant(signature, "float32", {}, {})
        full = plain_variant(signature, "float32", dict.fromkeys(self._names), {})
        variants = dict.fromkeys([plain, full])
        if "gradient" in self._parts:
            variants[replace(full, gradients=(signature.leader.name,))] = None
        return repr((signature.inputs, signature.options, *map(self._identity, variants)))

    def _source(self, variant: Variant, waits: bool) -> Source:
        return Traced.of(self._signature, self._program(variant, waits))

    def _spec(self, variant: Variant, gpu: Callable[[], Gpu | None]) -> CallSpec:
        return self._program(variant).spec

    def _may_return_tuple(self) -> bool:
        return True

    def _identity(self, variant: Variant) -> str:
        try:
            return self._program(variant).identity
        except (Error, KeyError):  # A record's variant may be one that it no longer has.
            return ""


class TracedBuiltIn(UserOperator[P]):
    """A built-in whose spec only a trace can tell. That is cached, so a later call needs no TVM."""

    def _version(self) -> Hashable:
        return 0

    def _fingerprint(self) -> Hashable:
        return Declared._fingerprint(self)

    def cache_key(self) -> str:
        return Declared.cache_key(self)

    def _source(self, variant: Variant, waits: bool) -> Source:
        return self

    def _traced_spec(self, variant: Variant, waits: bool) -> CallSpec:
        return cache.spec(self, replace(variant, tuning=None), waits)

    def _spec(self, variant: Variant, gpu: Callable[[], Gpu | None]) -> CallSpec:
        return self._traced_spec(variant, True)

    def _identity(self, variant: Variant) -> str:
        return lookup.BUILT_IN


class Around(UserOperator[...]):
    """An operator that is made of another, and changes only when that one does."""

    def __init__(self, signature: Signature, body: Any, base: Declared[...]) -> None:
        super().__init__(signature, body)
        self._base = base

    def _version(self) -> Hashable | None:
        return self._base._version()

    def _fingerprint(self) -> Hashable:
        return self._base._fingerprint()


class Derived(Around):
    """What forward mode or batching makes of an operator."""

    def __init__(self, base: Declared[...], step: Step) -> None:
        if step not in base._derived:
            base._derived[step] = step.signature(base._signature), {}, {}
        signature, *kept = base._derived[step]
        super().__init__(signature, None, base)
        self._plans, self._derived = kept
        self._parts = {"derived": (step, base._signature, base._parts)}


def part(operator: Declared[...], name: str) -> Callable[[F], F]:
    """Return a decorator that attaches a function to an operator under `name`."""

    def attach(function: F) -> F:
        if operator._sealed:
            raise UnsupportedError(
                f"{operator.__name__}: a built-in operator cannot be changed. Declare your own "
                "with tvmops.operator."
            )
        operator._parts[name] = function
        return function

    return attach


def operator(*bare: Any, **shapes: str) -> Callable[[Callable[P, Any]], Declared[P]]:
    """Make an operator, with a derived gradient, of a function written in TVM tensor expressions.

    Each array parameter gets a shape string that names its axes, such as `x="*rows cols"`. Equal
    names must have equal sizes. `*rows` is any number of axes, which the body sees as one and the
    result gets back. `"int *rows"` is an input of integers, and `"bool *rows"` a mask. An input
    whose default is None is optional. The body returns one tensor, or a tuple of them.

    A keyword's type is its annotation, else that of its default. A float or int is a run-time
    value. A bool, a str, a `tvmops.Static` value, or None in place of a number or an input,
    selects a variant.
    """
    if bare:
        raise InvalidArgumentError(
            f"{getattr(bare[0], '__name__', 'operator')}: tvmops.operator needs a shape string for "
            'each array, by name, as in @tvmops.operator(x="*rows cols").'
        )

    def decorate(body: Callable[P, Any]) -> Declared[P]:
        if not inspect.isfunction(body):
            raise InvalidArgumentError(f"operator: it decorates a function, not {body!r}.")
        for name in (name for name, text in shapes.items() if not isinstance(text, str)):
            raise InvalidArgumentError(
                f"{body.__name__}: the shape of {name} is {shapes[name]!r}, but must be a string "
                'of axis names, as in "*rows cols".'
            )
        declared: Declared[P] = UserOperator(signature_of(body, shapes), body)
        declared.__qualname__ = body.__qualname__
        return declared

    return decorate


# `bare` is there only to explain a mistake, so help() leaves it out.
operator.__signature__ = inspect.signature(operator).replace(  # type: ignore[attr-defined]
    parameters=[inspect.signature(operator).parameters["shapes"]]
)


def declare(
    *, result: str | None = None, **parameters: str | Mapping[str, Any]
) -> Callable[[Callable[P, Any]], Declared[P]]:
    """Make a built-in operator, which states its result's axes so that a call needs no trace.

    Each keyword describes the parameter of its name: a shape string for an input, or the fields
    of an `Input` (with `axes` as a shape string) or an `Option`. With no `result`, the body is a
    function of single elements, as for `transform`, and its inputs broadcast.
    """

    def decorate(body: Callable[P, Any]) -> Declared[P]:
        signature = signature_of(body, parameters)
        if result is None:
            return Declared(replace(signature, broadcasts=True), body)
        return Declared(replace(signature, result=tuple(result.split())), body)

    return decorate


def declare_traced(
    **parameters: str | Mapping[str, Any],
) -> Callable[[Callable[P, Any]], Declared[P]]:
    """Make a built-in that may do all that a user's operator may. Keywords are as for `declare`."""
    return lambda body: TracedBuiltIn(signature_of(body, parameters), body)
