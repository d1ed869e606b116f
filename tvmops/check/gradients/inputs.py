"""The arguments of the function under check, in float64, and those that `wrt` picks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.gradients.settings import invalid, is_integer
from tvmops.integrations.torch.library import is_tensor
from tvmops.runtime import dlpack
from tvmops.runtime.arguments import backend_of
from tvmops.runtime.arrays import as_array, check_unmasked


@dataclass(frozen=True, eq=False)
class CheckedInput:
    """An argument. If it is differentiable, `value` is the check's own copy, which it moves."""

    name: str
    position: int
    value: Any
    refusal: str = ""  # Why it has no gradient.
    may_lack_gradient: bool = False  # A Python float may as well be a setting as an input.

    @property
    def flat(self) -> np.ndarray:
        return self.value.reshape(-1)

    def index(self, element: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(element, self.value.shape)))


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or array.dtype.name == "bfloat16"


def from_tensor(name: str, value: Any) -> Any:
    """Return a tensor's values as a NumPy array, and anything else as it is."""
    if not is_tensor(value):
        return value
    tensor = backend_of("check_grad", value).accept("check_grad", name, value).detach().cpu()
    return backend_of("check_grad", tensor).numpy(tensor)


def make_input(
    name: str, position: int, value: Any, *, differentiable: bool = True
) -> CheckedInput:
    """Copy floating-point data to float64, and leave all else as it is."""
    check_unmasked("check_grad", name, value)
    if dlpack.is_needed_for(value):
        value = as_array("check_grad", name, value)
    if isinstance(value, list | tuple | float):
        try:
            array = np.asarray(value)
        except ValueError:
            return CheckedInput(name, position, value, "is not a rectangular array")
        if not array.size:
            return CheckedInput(name, position, value, "is empty")
    elif hasattr(value, "__array__"):
        array = as_array("check_grad", name, from_tensor(name, value))
    else:
        return CheckedInput(name, position, value, f"is of type {type(value).__name__}")
    if not is_float(array):
        return CheckedInput(name, position, value, f"is {array.dtype.name}")
    refusal = "" if differentiable else "is a constant of the operator"
    return CheckedInput(name, position, np.array(array, np.float64, order="C"), refusal)


def select(
    inputs: Sequence[CheckedInput], wrt: Any, masks: Sequence[Sequence[Any]]
) -> list[CheckedInput]:
    """Return the inputs to check. `masks` are the lists that one boolean for each may refer to."""
    if wrt is None:
        chosen = [given for given in inputs if not given.refusal]
        if not chosen:
            found = ", ".join(f"{given.name} {given.refusal}" for given in inputs) or "none given"
            raise invalid(f"there is nothing to compare without a floating-point input ({found})")
        return chosen
    items = np.atleast_1d(wrt).tolist() if isinstance(wrt, np.ndarray) else wrt
    items = items if isinstance(items, list | tuple) else [items]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        mask = next((mask for mask in masks if len(mask) == len(items)), None)
        if mask is None:
            raise invalid(
                f"wrt is {wrt!r}, but needs one boolean for each of the {len(masks[0])} arguments"
            )
        chosen = [given for given, wanted in zip(mask, items, strict=True) if wanted]
    else:
        chosen = list(dict.fromkeys(_find(inputs, item) for item in items))
    if not chosen:
        raise invalid(f"wrt is {wrt!r}, which picks no input, so there is nothing to compare")
    for given in chosen:
        if given.refusal:
            raise invalid(
                f"wrt picks {given.name}, but that {given.refusal}, so it has no gradient"
            )
    return chosen


def _find(inputs: Sequence[CheckedInput], item: Any) -> CheckedInput:
    for given in inputs:
        if item == given.position if is_integer(item) else str(item) == given.name:
            return given
    known = ", ".join(f"{given.name} ({given.position})" for given in inputs)
    raise invalid(f"wrt holds {item!r}, but must give the name or position of an input: {known}")
