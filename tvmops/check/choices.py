"""The types, optional inputs and options with which an operator is checked."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tvmops.check.case import CaseGroup
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.declaration import Declared
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX
from tvmops.runtime.options import distinct
from tvmops.runtime.signature import Option, Signature
from tvmops.runtime.variant import Variant

# For a number with no default. These suit a probability, a scale, a power and a window alike.
STAND_INS = {"float": 0.5, "int": 2}


def groups(signature: Signature, held: Sequence[Variant] | None = None) -> list[CaseGroup]:
    """Return those of the variants that a bundle holds, or else each type and kind of input."""
    if held is not None:
        specs = {spec.name: spec for spec in signature.inputs}
        return [
            CaseGroup(
                dtype,
                {
                    name: None if specs[name].neutral or other in (INDEX, BOOL) else other
                    for name, other in rest
                    if specs[name].optional or other not in (INDEX, BOOL)
                },
            )
            for (_, dtype), *rest in dict.fromkeys(variant.types for variant in held)
        ]
    others = [spec for spec in signature.inputs if spec is not signature.leader]
    labels = [spec.name for spec in others if spec.kind == "labels"]
    optional = [spec for spec in others if spec.optional]
    # Tables share a kernel, as in a bundle. Any other optional input is also tried alone.
    subsets = [[], *([spec] for spec in optional if not spec.neutral), optional]
    found = [
        CaseGroup(
            dtype, {**dict.fromkeys(soft, dtype), **dict.fromkeys(spec.name for spec in given)}
        )
        for dtype in FLOATS
        for soft in ([], labels)
        for given in subsets
    ]
    if floats := [spec.name for spec in others if spec.kind == "float" and not spec.neutral]:
        found.append(CaseGroup("bfloat16", dict.fromkeys(floats, "float32")))  # Mixed precision.
    if masks := [spec.name for spec in others if spec.kind == "mask"]:
        found += [CaseGroup(dtype, dict.fromkeys(masks, dtype)) for dtype in ("float32", "float64")]
    if integers := [spec.name for spec in others if spec.kind == "int"]:
        found.append(CaseGroup("float32", dict.fromkeys(integers, "int32")))
    return [group for place, group in enumerate(found) if group not in found[:place]]


def option_sets(
    declared: Declared[...],
    group: CaseGroup,
    settings: Mapping[str, Any],
    held: Sequence[Variant] | None = None,
) -> list[dict[str, Any]]:
    """Return a built-in's own sets of options, or one for each variant, with `settings` in each."""
    signature = declared._signature
    if "settings" in declared._parts:
        tried: list[dict[str, Any]] = declared._parts["settings"]()
        if any(spec.neutral and spec.name not in group.extra for spec in signature.inputs):
            # As in a bundle, an option that needs a kernel of its own is tried with the tables.
            switches = {option.name for option in signature.options if option.optional}
            tried = [options for options in tried if not switches & options.keys()]
    else:
        varied = [o for o in signature.options if o.name not in settings]
        varied = [o for o in varied if o.is_choice or o.optional or o.required]
        tried = [
            {option.name: value for option, value in zip(varied, values, strict=True)}
            for values in itertools.product(*(_values(signature, o, held or ()) for o in varied))
        ]
    return distinct(options | dict(settings) for options in tried)


def stand_ins(signature: Signature, tried: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return, as NAME=VALUE, the values that were made up for numbers with no default."""
    return [
        f"{option.name}={STAND_INS[option.kind]}"
        for option in signature.options
        if option.kind in STAND_INS and option.default is None
        if any(options.get(option.name) == STAND_INS[option.kind] for options in tried)
    ]


def _values(signature: Signature, option: Option, held: Sequence[Variant]) -> list[Any]:
    values: list[Any] = [] if option.required else [option.default]
    if option.kind == "bool":
        values += [False, True]
    elif option.is_choice:
        values += [*option.choices, *(v for h in held for n, v in h.choices if n == option.name)]
    if option.kind in STAND_INS and option.default is None and not (option.static and held):
        values.append(STAND_INS[option.kind])
    values += [None] * option.optional
    if not values:
        advice = "Annotate it with a Literal, or pass" if option.kind == "str" else "Pass"
        raise InvalidArgumentError(
            f"{signature.name}: {option.name} is a {option.kind} with no default, so a check needs "
            f"its values. {advice} --set {option.name}=VALUE."
        )
    return distinct(values)
