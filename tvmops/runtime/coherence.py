"""Checks that what a manifest says of an operator fits together, so that calls can rely on it."""

import re
from typing import Any

from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, INTEGERS
from tvmops.runtime.formulas import OPERATIONS
from tvmops.runtime.options import checked
from tvmops.runtime.parameters import LAYOUT, PER_CALL, parameters
from tvmops.runtime.signature import BROADCAST_AXES, INNER, UPSTREAM, Input, Signature, size_slot
from tvmops.runtime.variant import Variant

_TYPES = (*FLOATS, *INTEGERS, BOOL)
_TESTS = ("lt", "le", "eq", "ne", "and", "or", "not")
_OPERANDS = {"not": 1, "power_of_two": 1, "select": 3}  # The other operations take two.


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def is_axis(word: str) -> bool:
    """Tell whether this is a name, a name with a *, or a size."""
    return word.removeprefix("*").isidentifier() or bool(re.fullmatch("0|[1-9][0-9]{0,17}", word))


def check_signature(signature: Signature) -> None:
    """Raise ValueError, with a clause that says what is wrong."""
    name, inputs = signature.name, signature.inputs
    require(name.isidentifier() and not name.startswith("_"), f"{name!r} cannot name an operator")
    leads = any(spec.kind == "float" and not spec.optional for spec in inputs)
    require(leads and not inputs[0].optional, f"{name} lacks a first input, or one of floats")
    names = [spec.name for spec in inputs] + [option.name for option in signature.options]
    require(all(map(str.isidentifier, names)), f"a parameter of {name} has no valid name")
    _ = signature.python  # It raises ValueError for parameters that no function could have.
    for spec in inputs:
        is_extra = spec.optional and spec.keyword
        require(is_extra or not spec.neutral, f"{spec.name} cannot have a neutral value")
        stars = sum(axis.startswith("*") for axis in spec.axes)
        valid = (
            all(map(is_axis, spec.axes)) and stars <= 1 and not (spec.loose and len(spec.axes) != 1)
        )
        require(valid and not (signature.broadcasts and spec.axes), f"{spec.name} has wrong axes")
    require(set(signature.result or ()) <= set(signature.axes), f"{name}'s result has unknown axes")
    if signature.has_axis:
        own = inputs[0].axes
        require(len(own) == 2 and set(own) == set(signature.axes), f"{name} has no class axis")
    numbers = {o.name for o in signature.options if o.kind in ("float", "int") and not o.optional}
    for option in signature.options:
        if option.kind in ("axis", "reduction"):
            require(option.name == option.kind, f"{option.name} cannot be the {option.kind}")
        fits = type(option.unset) is (float if option.kind == "float" else int)
        require(
            option.unset is None or (fits and not option.static),
            f"{option.name} has a wrong stand-in",
        )
        for limit in option.low, option.high, option.unset:
            fits = not isinstance(limit, int) or abs(limit) < 2**63
            require(fits, f"{option.name} has a wrong range")
        is_tuple, repeats = option.kind == "tuple", option.items[1:] == ("...",)
        known = "..." not in option.items[: 1 if repeats else None]
        static = option.kind in ("float", "int", "tuple") if option.static else not is_tuple
        require(
            known and static and (is_tuple or not option.items), f"{option.name} has a wrong kind"
        )
        if option.at_most is not None:
            require({option.name, option.at_most} <= numbers, f"{option.name} has a wrong limit")
        if not option.required:
            try:
                checked(name, option, option.default)
            except ValueError:
                raise ValueError(f"{option.name} has a default that it does not allow") from None


def allowed_types(spec: Input) -> tuple[str, ...]:
    """Return the types in which a kernel may read an input."""
    kinds = {"float": FLOATS, "int": INTEGERS, "bool": (BOOL,), "labels": (INDEX, *FLOATS)}
    return (kinds | {"mask": (BOOL, *FLOATS)}).get(spec.kind, _TYPES)


def check_types(variant: Variant) -> None:
    known = all(dtype in _TYPES for _, dtype in variant.types)
    require(known and variant.types and variant.types[0][1] in FLOATS, "a type is unknown")


def check_kernel(signature: Signature, variant: Variant) -> None:
    check_types(variant)
    inputs, types = {spec.name: spec for spec in signature.inputs}, dict(variant.types)
    options = {option.name: option for option in signature.options}
    named = {*variant.gradients, *(name for axis in variant.pattern for name in axis)}
    required = {spec.name for spec in signature.inputs if not spec.optional}
    kernel = f"a kernel of {signature.name}"
    require(
        required | named <= types.keys() <= inputs.keys()
        and all(dtype in allowed_types(inputs[name]) for name, dtype in variant.types)
        and {*variant.given, *dict(variant.choices)} <= options.keys()
        and len(variant.pattern) <= len(BROADCAST_AXES),
        f"{kernel} does not fit its signature",
    )
    require(_has_right_spec(signature, variant), f"{kernel} has a wrong spec")
    require(_has_right_parameters(signature, variant), f"{kernel} has wrong parameters")


def _has_right_parameters(signature: Signature, variant: Variant) -> bool:
    """Those of each call come first. An input has all its layout parameters, or none."""
    listed = variant.parameters
    strided = {each.of for each in listed if each.role in LAYOUT}
    every = parameters(signature, variant.spec)
    expected = {each for each in every if each.role not in LAYOUT or each.of in strided}
    later = [each.role not in PER_CALL for each in listed]
    return set(listed) == expected and len(listed) == len(expected) and later == sorted(later)


def _has_right_spec(signature: Signature, variant: Variant) -> bool:
    spec, types = variant.spec, dict(variant.types).keys()
    numbers = {o.name: o.kind for o in signature.options if not o.is_choice}
    integers = {name for name, kind in numbers.items() if kind == "int"}
    arguments = {*map(size_slot, signature.axes), INNER, *integers}
    read = (bound.axis for bound in spec.bounds if not bound.target.startswith(UPSTREAM))
    axes = (*(axis for result in spec.results for axis in result.axes), *read)
    return (
        (len(spec.results) == 1 or (spec.is_tuple and len(spec.results) > 1))
        and not (spec.is_tuple and signature.result is not None)
        and all(r.dtype in _TYPES and set(r.overwrites) <= types for r in spec.results)
        and all(axis in signature.axes or _is_size(axis, arguments) for axis in axes)
        and all(r.dtype in _TYPES for r in spec.residuals)
        and all(_is_size(size, arguments) for r in spec.residuals for size in r.axes)
        and all(_is_formula(extent.size, arguments) for extent in spec.extents)
        and all(bound.source is None or bound.source in types for bound in spec.bounds)
        and all(
            _is_formula(r.test, {*arguments, *numbers}, (bool, float)) for r in spec.requirements
        )
    )


def _is_test(formula: Any) -> bool:
    if type(formula) is list and formula[:1] == ["select"]:
        return all(map(_is_test, formula[2:]))
    return type(formula) is bool or (
        type(formula) is list and bool(formula) and formula[0] in _TESTS
    )


def _is_size(formula: Any, arguments: set[str]) -> bool:
    return _is_formula(formula, arguments) and not (isinstance(formula, int) and formula < 0)


def _is_formula(formula: Any, arguments: set[str], constants: tuple[type, ...] = ()) -> bool:
    """`constants` are the types that it may hold besides int."""
    match formula:
        case bool() | float():
            return type(formula) in constants
        case str():
            return formula in arguments
        case int():
            return -(2**63) <= formula < 2**63
        case ["div" | "mod", _, 0]:
            return False
        case ["power_of_two", _] if constants:
            return False
        case ["and" | "or", *operands] if constants and not all(map(_is_test, operands)):
            return False
        case [str(name), *operands] if name in OPERATIONS:
            complete = len(operands) == _OPERANDS.get(name, 2)
            return complete and all(
                _is_formula(operand, arguments, constants) for operand in operands
            )
    return False
