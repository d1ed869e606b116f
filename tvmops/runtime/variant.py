"""What sets one compiled kernel of an operator apart from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tvmops.runtime.broadcasting import Pattern, places_in
from tvmops.runtime.call_spec import CallSpec, ResultSpec
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, INTEGERS, compute_type, upstream_type
from tvmops.runtime.fields import Constant
from tvmops.runtime.options import selected
from tvmops.runtime.parameters import Parameter, parameters
from tvmops.runtime.signature import BROADCAST_AXES, Input, Signature
from tvmops.runtime.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Variant:
    """The inputs given and their types, the options given in place of None, and the gradients.

    The types start with that of the input that sets the result's. `choices` are the options that
    are a bool, a str or static. With `wide_upstream`, a 16-bit result's upstream is float32.
    A kernel's own variant also has its `tuning` if any, its `parameters` and its `spec`.
    """

    types: tuple[tuple[str, str], ...]
    given: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()
    choices: tuple[tuple[str, Constant], ...] = ()
    pattern: Pattern = ()
    wide_upstream: bool = False
    tuning: Tuning | None = None
    parameters: tuple[Parameter, ...] = field(default=(), repr=False)
    spec: CallSpec = field(default=CallSpec(()), repr=False)

    @cached_property
    def _text(self) -> str:
        """Variants are compared as text, since choices of 1, 1.0 and True are equal as numbers."""
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @property
    def dtype(self) -> str:
        """The leader's type. A `transform` of integers and bools alone computes in float32."""
        return self.types[0][1] if self.types[0][1] in FLOATS else "float32"

    @property
    def compute_type(self) -> str:
        return compute_type(self.dtype)

    @property
    def generality(self) -> tuple[int, ...]:
        """Of the variants that serve a call, the least general is the fastest."""
        narrow = sum(dtype in INTEGERS and dtype != INDEX for _, dtype in self.types)
        return len(self.types), len(self.pattern), -narrow

    def upstream_type(self, result: ResultSpec) -> str:
        return upstream_type(result.dtype, self.dtype, self.wide_upstream)

    def compiled(self, signature: Signature, spec: CallSpec | None = None) -> "Variant":
        """Return the kernel's own variant. `spec` is a trace's, which a built-in does without."""
        spec = spec or declared_spec(signature, self)
        return replace(self, parameters=parameters(signature, spec), spec=spec)

    def serves(self, wanted: "Variant", signature: Signature) -> bool:
        """Tell whether this can stand in for `wanted`.

        It may have more neutral inputs, unit axes and gradients, and int64 for any integers.
        """
        neutral, own = {spec.name for spec in signature.inputs if spec.neutral}, dict(self.types)
        return (
            all(own.get(n) in (t, INDEX if t in INTEGERS else t) for n, t in wanted.types)
            and own.keys() - dict(wanted.types).keys() <= neutral
            and (self.given, repr(self.choices)) == (wanted.given, repr(wanted.choices))
            and set(wanted.gradients) <= set(self.gradients)
            and bool(wanted.gradients) == bool(self.gradients)
            and self.wide_upstream == wanted.wide_upstream
            and places_in(wanted.pattern, self.pattern) is not None
        )

    def __str__(self) -> str:
        parts = [f"{dtype} {name}" for name, dtype in self.types] + list(self.given)
        parts += [f"{name}={value!r}" for name, value in self.choices]
        gradients = f", gradient of {' and '.join(self.gradients)}" if self.gradients else ""
        return ", ".join(parts) + gradients


def declared_spec(signature: Signature, variant: Variant) -> CallSpec:
    """Return what a built-in's signature says of its one result, so that a call needs no trace.

    A function of single elements may write over any input that has all its axes.
    """
    dtype = variant.compute_type if signature.is_loss else variant.dtype
    axes, alike = signature.result or (), []
    if signature.broadcasts:
        axes = BROADCAST_AXES[: len(variant.pattern)]
        alike = [name for name, _ in variant.types if all(name in held for held in variant.pattern)]
    overwrites = tuple(name for name in alike if (name, dtype) in variant.types)
    return CallSpec((ResultSpec(axes, dtype, overwrites),))


def usual_type(spec: Input, dtype: str) -> str:
    """Return an input's type in a call on `dtype`, unless another is asked for."""
    return {"int": INDEX, "labels": INDEX, "bool": BOOL, "mask": BOOL}.get(spec.kind, dtype)


def plain_variant(
    signature: Signature, dtype: str, extra: Mapping[str, str | None], options: Mapping[str, Any]
) -> Variant:
    """Return the variant that `--dtype`, `--with` and `--set` name, with no gradient."""
    types = {signature.leader.name: dtype}
    for spec in (spec for spec in signature.inputs if spec.name in extra or not spec.optional):
        usual = extra.get(spec.name) or usual_type(spec, dtype)
        types.setdefault(spec.name, compute_type(dtype) if spec.neutral else usual)
    defaults = {option.name: option.default for option in signature.options}
    numbers = {o.name: 0 for o in signature.options if o.required and not o.is_choice}
    given, choices = selected(signature, defaults | numbers | dict(options))
    pattern = (tuple(types),) if signature.broadcasts else ()
    return Variant(tuple(types.items()), given, (), choices, pattern)
