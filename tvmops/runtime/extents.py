"""Refuses a call that fails a `te.require`, or would give a stage a negative size."""

from collections.abc import Mapping
from typing import Any

from tvmops.errors import InvalidArgumentError
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.formulas import evaluate, leaves, names_in


def negative_size(stage: str, size: int, where: str = "") -> str:
    return (
        f"{where}the stage {stage} has an axis of size {size}. No size may be negative: TE does "
        "not count from the end, or infer a size of -1. For an empty stage, write te.max(size, 0)"
    )


def check_requirements(operator: str, spec: CallSpec, scalars: Mapping[str, float]) -> None:
    """Raise for a test that fails. One that needs more than these scalars is left for later."""
    for requirement in spec.requirements:
        if not evaluate(requirement.test, scalars):
            used = {n: value for n, value in scalars.items() if n in names_in(requirement.test)}
            given = f" The call has {_given(used)}." if used else ""
            raise InvalidArgumentError(f"{operator}: {requirement.message.rstrip('.')}.{given}")


def check_extents(operator: str, spec: CallSpec, scalars: Mapping[str, float]) -> None:
    """Raise for a negative size, unless it comes from an empty axis: that stage is empty too."""
    for extent in spec.extents:
        used = {name: scalars[name] for name in names_in(extent.size)}
        empty = any(name.startswith("#") and not value for name, value in used.items())
        if not empty and (size := evaluate(extent.size, used)) < 0:
            problem = negative_size(extent.stage, size, f"with {_given(used)}, ")
            raise InvalidArgumentError(f"{operator}: {problem}.")


def numbers_in(spec: CallSpec, options: Mapping[str, Any]) -> list[int]:
    """Return the integers that the requirements use, from which valid sizes may be guessed."""
    used = (leaf for requirement in spec.requirements for leaf in leaves(requirement.test))
    return [number for leaf in used if type(number := options.get(leaf, leaf)) is int]


def _given(used: Mapping[str, float]) -> str:
    return " and ".join(f"{name.lstrip('#*')} = {value}" for name, value in used.items())
