"""Calls an operator on the TE tensors of another's body. Its stages become that body's."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tvmops.errors import CallError, InvalidArgumentError, UnsupportedError
from tvmops.frontend.recording import UNROUNDED, Recording, in_a_body
from tvmops.frontend.tensors import (
    as_results,
    as_tensor,
    copied,
    is_expression,
    kind_of,
    with_gradient,
)
from tvmops.frontend.trace import arguments, elementwise
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.runtime.faults import LARGEST_PROBABILITY
from tvmops.runtime.options import check_names, checked, describe_range
from tvmops.runtime.signature import Input, Option, Signature

Dims = tuple[Any, ...]  # Sizes, as TE expressions.


def called(
    signature: Signature,
    parts: Mapping[str, Any],
    given: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """Return what the operator gives for an input each, or None, and these options."""
    recording = in_a_body(signature.name)
    check_names(signature, keywords)
    options = {
        o.name: _option(signature.name, o, keywords.get(o.name, o.default), recording.real)
        for o in signature.options
    }
    _require_ranges(signature, options, recording)
    specs = {spec.name: spec for spec in signature.inputs}
    inputs = {
        name: _input(signature.name, specs[name], value, recording.real)
        for name, value in zip(specs, given, strict=True)
        if value is not None
    }
    if signature.broadcasts:
        return _broadcast(signature, parts["body"], inputs, options, recording)

    rank = inputs[signature.leader.name].ndim
    axis = _class_axis(signature, options["axis"], rank) if signature.has_axis else rank - 1
    if signature.has_axis:
        inputs = {
            n: _moved(x, axis, rank - 1) if x.ndim == rank and len(specs[n].axes) == 2 else x
            for n, x in inputs.items()
        }
    axes = _Axes(signature.name, recording)
    inputs = {name: axes.flattened(specs[name], tensor) for name, tensor in inputs.items()}
    call = arguments(signature, inputs, options)
    returned = parts["body"](*call[0], **call[1])
    results = as_results(returned)
    if "gradient" in parts:
        floats = [name for name, tensor in inputs.items() if "float" in str(tensor.dtype)]
        results = with_gradient(
            recording, parts["gradient"], returned, call, inputs, floats
        ).outputs

    if signature.is_loss:
        (rows,), row = results, te.reduce_axis((0, results[0].shape[0]))
        if keywords.get("reduction", "mean") == "none":
            return copied(axes.restored(rows), UNROUNDED)
        return copied(te.compute((), lambda: te.sum(rows[row], row), signature.name), UNROUNDED)
    results = tuple(map(axes.restored, results))
    if signature.has_axis:
        results = tuple(_moved(result, rank - 1, axis) for result in results)
    return results if isinstance(returned, tuple) else results[0]


def linear(hidden: Any, matrix: Any, bias: Any) -> Any:
    """Return `hidden @ matrix.T + bias`."""
    recording, k = in_a_body("linear_cross_entropy"), te.reduce_axis((0, hidden.shape[-1]))
    if not isinstance(matrix, te.Tensor) or matrix.ndim != 2:
        raise CallError("matrix of linear_cross_entropy must be a TE tensor with two axes.")
    _require_equal(
        recording, hidden.shape[-1], matrix.shape[1], "hidden and matrix need as many features"
    )
    shape = [*hidden.shape[:-1], matrix.shape[0]]
    logits = te.compute(
        shape, lambda *i: te.sum(hidden(*i[:-1], k) * matrix[i[-1], k], k), "logits"
    )
    if bias is None:
        return logits
    _require_equal(recording, bias.shape[0], matrix.shape[0], "bias needs a value for each class")
    return te.compute(shape, lambda *i: logits(*i) + bias[i[-1]], "logits")


def _option(name: str, option: Option, value: Any, real: str) -> Any:
    """Return an option as a body sees it. A number may be an expression of the caller's own."""
    if not is_expression(value):
        value = checked(name, option, value)
        if (value is None and option.is_switch) or option.is_choice or option.kind == "axis":
            return value
        value = option.passed(value)
        if option.kind == "float":
            return tirx.Cast(real, tirx.FloatImm("float64", value))  # See constants.py.
        return tirx.IntImm(INDEX, value)
    if isinstance(value, tirx.IntImm):  # A fixed size.
        return _option(name, option, value.value, real)
    if option.is_choice or option.kind not in ("float", "int"):
        raise UnsupportedError(
            f"{option.name} of {name} is an expression, but must be a Python value. Declare the "
            "option that it comes from as tvmops.Static."
        )
    expression = tvm.runtime.convert(value)
    if option.kind == "int" and "float" in str(expression.ty.dtype):
        raise InvalidArgumentError(f"{option.name} of {name} is a float, but must be an integer.")
    if te.compute((), lambda: expression).op.input_tensors:
        raise UnsupportedError(
            f"{option.name} of {name} reads an array, but an option has no gradient. It may be "
            "made of sizes and options."
        )
    return expression.astype(real) if option.kind == "float" else expression.astype(INDEX)


def _require_ranges(signature: Signature, options: Mapping[str, Any], recording: Recording) -> None:
    """Here an option may be an expression, so it is the caller's call that checks its range."""
    for option in (o for o in signature.options if is_expression(options[o.name])):
        value, subject = options[option.name], f"{option.name} of {signature.name} must be"
        if option.low is not None and option.high is not None:
            within = te.all(value >= option.low, value <= option.high)
            within = within if option.unset is None else te.any(within, value == option.unset)
            recording.ranges.append((within, f"{subject} {describe_range(option)}"))
        if option.at_most:
            most = options[option.at_most]
            recording.ranges.append((value <= most, f"{subject} at most {option.at_most}"))


def _input(name: str, spec: Input, value: Any, real: str) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = tirx.const(value, real if spec.kind == "float" else INDEX)
    if not (isinstance(value, te.Tensor) or is_expression(value)):
        raise CallError(
            f"{spec.name} of {name} is {kind_of(value)}, but inside a body it must be a TE tensor. "
            "Give the array a parameter of its own."
        )
    tensor = as_tensor(value, "")
    dtype = str(tensor.dtype)
    kind = "float" if "float" in dtype else BOOL if dtype == BOOL else "int"
    if kind not in {"labels": ("float", "int"), "mask": ("float", BOOL), "any": (kind,)}.get(
        spec.kind, (spec.kind,)
    ):
        raise InvalidArgumentError(
            f"{spec.name} of {name} is {dtype}, but must be {spec.kind}. Convert it with .astype."
        )
    return _probabilities(tensor) if spec.probabilities else tensor


def _probabilities(tensor: Any) -> Any:
    """A stage's values have no way to raise an error, so one that is out of range becomes NaN."""

    def element(*point: Any) -> Any:
        p = tensor(*point)
        return te.if_then_else(te.any(p < 0, p > LARGEST_PROBABILITY), math.nan, p)

    return te.compute(tensor.shape, element, tensor.op.name)


def _class_axis(signature: Signature, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(
            f"axis of {signature.name} is {axis}, but {signature.leader.name} has {rank} axes."
        )
    return axis % rank


def _moved(tensor: Any, old: int, new: int) -> Any:
    def moved(items: Sequence[Any], a: int, b: int) -> list[Any]:
        rest = list(items)
        rest.insert(b, rest.pop(a))
        return rest

    if old == new:
        return tensor
    shape = moved(tensor.shape, old, new)
    return te.compute(shape, lambda *point: tensor(*moved(point, new, old)), tensor.op.name)


def _require_equal(recording: Recording, a: Any, b: Any, message: str) -> None:
    if not a.same_as(b):
        recording.requirements.append((a == b, message))


class _Axes:
    """Matches tensors with an operator's named axes, and flattens those that a star stands for."""

    def __init__(self, name: str, recording: Recording) -> None:
        self._name, self._recording = name, recording
        self._dims: dict[str, Dims] = {}
        self._sizes: dict[str, Any] = {}  # What the body sees.

    def flattened(self, spec: Input, tensor: Any) -> Any:
        axes = spec.axes_for(str(tensor.dtype))
        for axis, dims in zip(axes, self._split(spec, axes, tuple(tensor.shape)), strict=True):
            known = self._dims.setdefault(
                axis, (tirx.IntImm(INDEX, int(axis)),) if axis.isdigit() else dims
            )
            problem = (
                f'{spec.name} of {self._name} does not fit its axes, "{" ".join(axes)}", in {axis}'
            )
            if len(known) != len(dims):
                raise InvalidArgumentError(f"{problem}.")
            for a, b in zip(known, dims, strict=True):
                _require_equal(self._recording, a, b, problem)
            if axis not in self._sizes:
                self._sizes[axis] = known[0] if len(known) == 1 else self._variable(axis, known)
        shape = [self._sizes[axis] for axis in axes]
        if len(shape) == tensor.ndim and all(
            a.same_as(b) for a, b in zip(shape, tensor.shape, strict=True)
        ):
            return tensor

        def element(*point: Any) -> Any:
            along = zip(point, axes, strict=True)
            return tensor(*(i for at, axis in along for i in _digits(at, self._dims[axis])))

        return te.compute(shape, element, tensor.op.name)

    def restored(self, result: Any) -> Any:
        """Give a result back the real axes behind each flattened one."""
        flat = [(size, self._dims[axis]) for axis, size in self._sizes.items()]
        parts = [next((d for size, d in flat if size.same_as(own)), (own,)) for own in result.shape]
        if all(len(dims) == 1 for dims in parts):
            return result

        def element(*point: Any) -> Any:
            indices, at = iter(point), []
            for dims in parts:
                at.append(tirx.IntImm(INDEX, 0))
                for size in dims:
                    at[-1] = at[-1] * size + next(indices)
            return result(*at)

        return te.compute(
            [size for dims in parts for size in dims], element, result.op.name, result.op.tag
        )

    def _split(self, spec: Input, axes: tuple[str, ...], shape: Dims) -> list[Dims]:
        star = next((place for place, axis in enumerate(axes) if axis.startswith("*")), None)
        extra = len(shape) - len(axes)
        if spec.kind == "mask" and extra < 0:
            return [()] * -extra + [(size,) for size in shape]
        if extra < -(star is not None) or (star is None and extra):
            raise InvalidArgumentError(
                f'{spec.name} of {self._name} has {len(shape)} axes, but needs "{" ".join(axes)}".'
            )
        parts: list[Dims] = [(size,) for size in shape]
        if star is not None:
            parts[star : star + extra + 1] = [shape[star : star + extra + 1]]
        return parts

    def _variable(self, axis: str, dims: Dims) -> Any:
        """A variable of its own tells this size from an equal one in a result's shape."""
        variable = te.var(axis.lstrip("*"), INDEX)
        self._recording.sizes.append(
            (variable, functools.reduce(operator.mul, dims, tirx.IntImm(INDEX, 1)))
        )
        return variable


def _digits(index: Any, dims: Dims) -> list[Any]:
    found = []
    for size in reversed(dims[1:]):
        found.append(index % size)
        index = index // size
    return [index, *reversed(found)] if dims else []


def _broadcast(
    signature: Signature,
    body: Any,
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
    recording: Recording,
) -> Any:
    """An axis broadcasts if it is missing or has the fixed size 1."""

    def is_unit(size: Any) -> bool:
        return isinstance(size, tirx.IntImm) and size.value == 1

    shape = []
    for place in range(-max(tensor.ndim for tensor in inputs.values()), 0):
        present = [x.shape[place] for x in inputs.values() if x.ndim >= -place]
        first, *others = [size for size in present if not is_unit(size)] or present
        for other in others:
            _require_equal(
                recording, first, other, f"the arrays of {signature.name} do not broadcast"
            )
        shape.append(first)

    def element(point: tuple[Any, ...]) -> Any:
        own = (
            (x, zip(point[len(point) - x.ndim :], x.shape, strict=True)) for x in inputs.values()
        )
        return body(
            *(x(*(0 if is_unit(size) else i for i, size in along)) for x, along in own), **options
        )

    return elementwise(element, shape, recording.real)
