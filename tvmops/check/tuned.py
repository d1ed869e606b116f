"""Checks a bundle's tuned kernels, which calls of the other checks' sizes would not reach."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops.check.agreement import Expected, named_results, rounded_operands
from tvmops.check.nearby import nearby
from tvmops.check.on_gpu import OnGpu
from tvmops.check.samples import make_inputs, real_axes
from tvmops.check.sizes import layout_of
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.backend import Shape
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.cuda.gpu import PORTABLE, Gpu
from tvmops.runtime.differentiable import as_tuple
from tvmops.runtime.dtypes import numpy_type
from tvmops.runtime.extents import check_requirements, numbers_in
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options
from tvmops.runtime.plan import scalars_of
from tvmops.runtime.shapes import Sizes
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant

ROWS = 131  # More than any vector of rows, and a multiple of none.
MOST_ELEMENTS = 1 << 18


def mismatches(
    operator: BundledOperator,
    declared: Operator[...],
    gpu: Gpu | None,
    dtype: str,
    options: Mapping[str, Any],
) -> Iterator[str]:
    """Yield, for each tuned kernel of this type, how it differs from the default one, or ""."""
    level = operator._bundle._module and operator._bundle._module.target
    for symbol, variant in operator._entry.kernels.items():
        tuning = variant.tuning
        if not tuning or variant.dtype != dtype:
            continue
        if not (tuning.target.startswith(PORTABLE) if gpu else tuning.target == level):
            continue
        given = {**dict.fromkeys(variant.given, 2), **dict(variant.choices)}
        given |= {
            o.name: options[o.name]
            for o in operator._signature.options
            if o.required and not o.is_choice
        }
        given |= {"axis": 1} if tuning.strided else {}
        shape, others = _shapes(operator._signature, variant)
        if variant.spec.requirements:
            shape, others = _allowed(operator._signature, variant, shape, others, given)
        rng = np.random.default_rng(0)
        inputs = make_inputs(declared, rng, shape, dtype, dict(variant.types), given, others)
        default, tuned = (
            _results(_only(operator, kernels), gpu, variant, inputs | given)
            for kernels in ({}, {symbol: variant})
        )
        half = rounded_operands(variant)
        found = (Expected(name, default[name], half).mismatch(tuned[name]) for name in default)
        problem = next(filter(None, found), "")
        yield problem and f"with tuning record {tuning.record}, {problem}"


def _shapes(signature: Signature, variant: Variant) -> tuple[Shape, dict[str, Shape]]:
    """Return a small shape that has the kernel's class count, and those of broadcast inputs."""
    assert variant.tuning
    classes = variant.tuning.classes
    rank = len(variant.pattern or signature.inputs[0].axes)
    rows = min(max(MOST_ELEMENTS // (classes or 1), 3), ROWS)
    if variant.tuning.strided:
        return (2, classes or 1, rows), {}
    if signature.broadcasts:
        sizes = (*[rows, *[2] * rank][: rank - 1], classes) if classes else (MOST_ELEMENTS + 3,)
        along = list(zip(sizes, variant.pattern, strict=True))
        shapes = {n: tuple(s if n in held else 1 for s, held in along) for n, _ in variant.types}
        return shapes.pop(signature.leader.name), shapes
    fixed = {signature.leader.axes[-1]: classes} if classes else {}
    axes = signature.inputs[0].axes
    shape = (int(a) if a.isdigit() else fixed.get(a, 2 if i else rows) for i, a in enumerate(axes))
    return tuple(shape), {axis.lstrip("*"): (size,) for axis, size in fixed.items()}


def _allowed(
    signature: Signature, variant: Variant, shape: Shape, others: dict[str, Shape], given: Any
) -> tuple[Shape, dict[str, Shape]]:
    """Move the sizes, but for the classes, to some that pass the operator's requirements."""
    assert variant.tuning
    sizes, options = real_axes(signature, shape, others), check_options(signature, given)
    fixed = signature.leader.axes[-1:] if variant.tuning.classes else ()
    numbers = {abs(number) for number in numbers_in(variant.spec, options) if number}
    for near in (sizes, *nearby(sizes, numbers, fixed)):
        with suppress(InvalidArgumentError):
            scalars = scalars_of(signature, Sizes(near), options)
            check_requirements(signature.name, variant.spec, scalars)
            layout = layout_of(signature, near)
            return layout.shape, dict(layout.others)
    return shape, others


def _only(operator: BundledOperator, kernels: Mapping[str, Variant]) -> Operator[...]:
    """Return the operator with no tuned kernel, or with this one for every call."""
    entry = replace(operator._entry, kernels=dict(kernels or operator._variants))
    alone = BundledOperator(operator._bundle, entry)
    alone._variants = entry.kernels
    return alone


def _results(
    operator: Operator[...], gpu: Gpu | None, variant: Variant, arguments: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    call = OnGpu(operator, gpu) if gpu else operator
    if not variant.gradients:
        value, gradients = call(**arguments), ()
    else:
        rng, wrt = np.random.default_rng(0), variant.gradients
        values = as_tuple(call.value_and_grad(**arguments, wrt=wrt)[0])
        upstreams = tuple(
            np.asarray(rng.uniform(-2, 2, np.shape(each)), numpy_type(variant.upstream_type(spec)))
            for each, spec in zip(values, variant.spec.results, strict=True)
        )
        upstream = upstreams if variant.spec.is_tuple else upstreams[0]
        value, gradients = call.value_and_grad(**arguments, wrt=wrt, upstream=upstream)
    return {name: np.asarray(a) for name, a in named_results(variant, value, gradients).items()}
