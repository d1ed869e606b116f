"""The calls that `tvmops check` makes: each type and kind of input, at sizes for each rule."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.compare import errors
from tvmops.check.samples import make_inputs
from tvmops.compiler.declaration import Declared
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.dtypes import FLOATS, INDEX
from tvmops.runtime.operator import Operator

# Shapes with their class axis: empty, around the vector widths, and one for each schedule.
SHAPES = (
    ((0, 5), -1),
    ((1, 1), -1),
    ((3, 3), -1),
    ((37, 10), -1),
    ((5, 17), -1),
    ((19, 65), -1),
    ((40, 1003), -1),
    ((2, 65539), -1),
    ((3, 7, 35), 1),
    ((70, 3), 0),
)
IGNORED_SHARE = 0.2


@dataclass(frozen=True)
class Group:
    """A type for the first input, and the other inputs given, as `--with` names them."""

    dtype: str
    extra: Mapping[str, str | None]

    def __str__(self) -> str:
        return " ".join(name + (f":{t}" if t else "") for name, t in self.extra.items()) or "-"


@dataclass(frozen=True)
class Outcome:
    """The worst error of a group's calls, as a share of the error allowed, and where it was."""

    calls: int
    worst: float
    where: str

    @property
    def passed(self) -> bool:
        return self.worst <= 1


def groups(operator: Operator[...]) -> list[Group]:
    """Return what there is to check: all that a bundle holds, or else each type and label kind."""
    specs = operator._signature.inputs[1:]
    optional = dict.fromkeys(spec.name for spec in specs if spec.optional)
    if isinstance(operator, BundledOperator):
        held = (variant.types for variant in operator._variants.values())
        typed = dict.fromkeys(tuple(p for p in types if p[0] not in optional) for types in held)
        plain = [Group(first, {n: t for n, t in rest if t != INDEX}) for (_, first), *rest in typed]
    else:
        labels = [spec.name for spec in specs if spec.kind == "labels"]
        plain = [Group(t, dict.fromkeys(soft, t)) for t in FLOATS for soft in ([], labels)]
    return [Group(g.dtype, {**g.extra, **more}) for g in plain for more in ({}, optional)]


def run(operator: Operator[...], declared: Declared[...], group: Group, seed: int) -> Outcome:
    rng, calls, worst = np.random.default_rng(seed), 0, (0.0, "")
    for shape, options in _calls(declared, group):
        inputs = make_inputs(declared, rng, shape, group.dtype, group.extra, options)
        for spec in declared._signature.inputs:
            if spec.kind == "labels" and inputs[spec.name].dtype.kind == "i":
                ignored = rng.random(inputs[spec.name].shape) < IGNORED_SHARE
                inputs[spec.name][ignored] = declared.__signature__.parameters[
                    "ignore_index"
                ].default
        upstream = rng.uniform(-2, 2, np.shape(operator(**inputs, **options))).astype(np.float32)
        calls += 1
        for what, share in errors(operator, declared, inputs, options, upstream).items():
            settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
            worst = max(worst, (share, f"{what} at {'x'.join(map(str, shape))} with {settings}"))
    return Outcome(calls, *worst)


def _calls(
    declared: Declared[...], group: Group
) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    switches = {option.name for option in declared._signature.options if option.default is None}
    has_tables = any(
        spec.optional and spec.name in group.extra for spec in declared._signature.inputs
    )
    tried: list[dict[str, Any]] = declared._parts["settings"]()
    for settings in tried:
        # As in a bundle, an option that needs a kernel of its own is tried with all the inputs.
        if has_tables or not switches & settings.keys():
            for shape, axis in SHAPES:
                yield shape, {**settings, "axis": axis}
