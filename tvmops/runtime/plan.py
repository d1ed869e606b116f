"""All that follows from a call's shapes, types and options, worked out once and then reused."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.runtime.dtypes import INDEX, numpy_type
from tvmops.runtime.library import Kernel
from tvmops.runtime.options import check_options
from tvmops.runtime.shapes import Shape, Sizes, match_shapes, match_types
from tvmops.runtime.signature import REDUCTIONS, Input, Signature
from tvmops.runtime.variant import Variant

FindKernel = Callable[[Variant], Kernel]
Layout = tuple[Shape, np.dtype]


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run one kind of call."""

    kernel: Kernel
    options: dict[str, Any]
    sizes: Sizes
    dtypes: tuple[np.dtype | None, ...]  # The type in which the kernel reads each input.
    stand_ins: tuple[np.ndarray | None, ...]  # Neutral values for the inputs left out.
    wrt: tuple[int, ...]
    result_shape: Shape
    result_dtype: np.dtype
    reduced: bool
    scalars: bytes


def make_plan(
    signature: Signature,
    find: FindKernel,
    layouts: tuple[Layout | None, ...],
    wrt: tuple[int, ...],
    given: Mapping[str, Any],
) -> Plan:
    """Check a call and find its kernel."""
    options = check_options(signature, given)
    names = [spec.name for spec in signature.inputs]
    present = {name: layout for name, layout in zip(names, layouts, strict=True) if layout}
    types = match_types(signature, {name: dtype for name, (_, dtype) in present.items()})
    shapes = {name: shape for name, (shape, _) in present.items()}
    sizes = match_shapes(signature, shapes, types, options["axis"])
    for position in wrt:
        _check_differentiable(signature, signature.inputs[position], types)
    variant = Variant(
        tuple(types.items()),
        tuple(
            o.name for o in signature.options if o.default is None and options[o.name] is not None
        ),
        tuple(names[position] for position in sorted(wrt)),
    )
    kernel = find(variant)
    served = dict(kernel.variant.types)
    reduced = options["reduction"] != "none"
    return Plan(
        kernel,
        options,
        sizes,
        tuple(numpy_type(types[name]) if name in types else None for name in names),
        tuple(
            _neutral(spec, sizes, served[spec.name]) if spec.name in served.keys() - types else None
            for spec in signature.inputs
        ),
        wrt,
        () if reduced else sizes.shape(signature.result),
        np.dtype(variant.compute_type),
        reduced,
        _pack_scalars(signature, sizes, options),
    )


def _check_differentiable(signature: Signature, spec: Input, types: Mapping[str, str]) -> None:
    if not spec.differentiable:
        allowed = " and ".join(other.name for other in signature.inputs if other.differentiable)
        raise UnsupportedError(
            f"{signature.name}: {spec.name} has no gradient. There are gradients for {allowed}."
        )
    if types[spec.name] == INDEX:
        raise InvalidArgumentError(
            f"{signature.name}: wrt names {spec.name}, which holds integers, but only a "
            "floating-point input has a gradient."
        )


def _neutral(spec: Input, sizes: Sizes, dtype: str) -> np.ndarray:
    shape = sizes.shape(spec.axes)
    return np.full(shape, 1 if spec.neutral == "ones" else 1 / max(math.prod(shape), 1), dtype)


def _pack_scalars(signature: Signature, sizes: Sizes, options: Mapping[str, Any]) -> bytes:
    """Return the kernel's arguments after the pointers, in the order of `Signature.slots`."""
    values = [math.prod(sizes.axes[axis]) for axis in signature.axes]
    values += [sizes.inner, int(options["reduction"] == "none")]
    formats = "q" * len(values)
    for option in signature.options:
        value = options[option.name]
        values.append(REDUCTIONS.index(value) if option.kind == "reduction" else value or 0)
        formats += "d" if option.kind == "float" else "q"
    return struct.pack(formats, *values)
