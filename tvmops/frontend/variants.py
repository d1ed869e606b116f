"""Chooses the variants that a bundle holds: as few as serve every call."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.broadcasting import Pattern
from tvmops.runtime.coherence import allowed_types
from tvmops.runtime.dtypes import FLOATS, compute_type
from tvmops.runtime.options import checked, distinct, selected
from tvmops.runtime.signature import Option, Signature
from tvmops.runtime.variant import Variant, usual_type

Types = tuple[tuple[str, str], ...]


def variants(
    signature: Signature,
    dtype: str,
    extra: Mapping[str, Sequence[str]],
    settings: Mapping[str, Sequence[Any]],
    fixed: bool = False,
) -> list[Variant]:
    """Return variants that serve every call on `dtype`, and on the `extra` types of other inputs.

    `settings` gives more values of str and static options, or if they are `fixed`, the only ones.
    Only the plainest calls get kernels without the per-class tables. Others pass neutral ones.
    """
    real = compute_type(dtype)
    tables = tuple((spec.name, real) for spec in signature.inputs if spec.neutral)
    differentiable = [spec.name for spec in signature.inputs if spec.differentiable]
    names = [option.name for option in signature.options]
    values = [
        (_one_value if fixed and o.is_choice else _values)(signature, o, settings.get(o.name, ()))
        for o in signature.options
    ]
    selections = [
        selected(signature, dict(zip(names, chosen, strict=True)))
        for chosen in itertools.product(*values)
    ]
    found = []
    for types, (given, choices), pattern in itertools.product(
        _types(signature, dtype, extra), selections, _patterns(signature)
    ):
        gradients = tuple(name for name in differentiable if dict(types).get(name) in FLOATS)
        for held in [types + tables] if given else [types, types + tables]:
            found.append(Variant(held, given, (), choices, pattern))
            found.append(Variant(held, given, gradients, choices, pattern))
            if dtype != real and not signature.is_loss:
                found.append(Variant(held, given, gradients, choices, pattern, wide_upstream=True))
    return list(dict.fromkeys(found))


def _types(signature: Signature, dtype: str, extra: Mapping[str, Sequence[str]]) -> Iterator[Types]:
    """Yield the inputs' types. The compute type is that of no others, the parameters, or all."""
    others = [s for s in signature.inputs if s is not signature.leader and not s.neutral]
    for wide in [], [spec for spec in others if signature.is_parameter(spec)], others:
        choices: list[list[str | None]] = []
        for spec in others:
            usual = compute_type(dtype) if spec in wide else dtype
            kinds = [usual_type(spec, usual), *[usual] * (spec.kind in ("labels", "mask"))]
            more = [t for t in extra.get(spec.name, ()) if t in allowed_types(spec)]
            choices.append([*kinds, *more, *[None] * spec.optional])
        for types in itertools.product(*choices):
            present = ((spec.name, t) for spec, t in zip(others, types, strict=True) if t)
            yield (signature.leader.name, dtype), *present


def _values(signature: Signature, option: Option, more: Sequence[Any]) -> list[Any]:
    """Return one value of an option for each variant that it can select."""
    if option.unset is not None:
        return [option.default]
    values: list[Any] = [False, True] if option.kind == "bool" else [0]
    if option.kind == "str":
        values = [v for v in (option.default, *(option.choices or more)) if isinstance(v, str)]
    if option.static:
        values = [] if option.default is None else [option.default]
        for value in (value for value in more if value is not None):
            with contextlib.suppress(InvalidArgumentError):  # It is for another operator's option.
                values.append(checked(signature.name, option, value))
    if not (values or option.optional):
        kind = "static" if option.static else "a str"
        raise InvalidArgumentError(
            f"{signature.name}: {option.name} is {kind} with no default, so a bundle needs its "
            f"values. Give each as --set {option.name}=VALUE."
        )
    return [None] * option.optional + distinct(values)


def _one_value(signature: Signature, option: Option, given: Sequence[Any]) -> list[Any]:
    values = []
    for value in given:
        with contextlib.suppress(InvalidArgumentError):  # It is for another operator's option.
            values.append(checked(signature.name, option, value))
    if len(values := distinct(values or [option.default] * (not option.required))) != 1:
        raise InvalidArgumentError(
            f"{signature.name}: an export fixes {option.name}, so it needs exactly one value. Give "
            f"--set {option.name}=VALUE once, and export another library for any other."
        )
    return values


def _patterns(signature: Signature) -> list[Pattern]:
    """Return the ways in which the other inputs broadcast to the first one's shape.

    The last serves any shape of up to eight axes. Those before it are the ones that must be fast.
    """
    if not signature.broadcasts:
        return [()]
    every = tuple(spec.name for spec in signature.inputs)
    first = every[:1]
    if every == first:
        return [(first,)]
    return [
        (every,),
        (first,),
        (first, every),
        (first, every, first),
        (every, first) * 4 + (every,),
    ]
