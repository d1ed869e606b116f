"""Runs a declaration on placeholders, to get one variant's TE tensors and then its program."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import te

from tvmops.compiler.declaration import Declared
from tvmops.compiler.graph import Buffer, Store, argument, axes_of, reduce, select
from tvmops.compiler.inline import Inliner
from tvmops.compiler.program import FAULTS, Program
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.signature import (
    RESULT,
    TOTAL,
    UPSTREAM,
    UPSTREAM_STEP,
    gradient_slot,
    size_slot,
)
from tvmops.runtime.variant import Variant


@dataclass(frozen=True)
class Trace:
    """A variant's TE variables, placeholders and outputs, each by its kernel argument's name."""

    scalars: dict[str, Any]
    inputs: dict[str, Any]
    outputs: dict[str, Any]


def trace(operator: Declared[...], variant: Variant) -> Trace:
    signature, types, real = operator._signature, dict(variant.types), variant.compute_type
    scalars = {size_slot(axis): te.var(axis.lstrip("*"), INDEX) for axis in signature.axes}
    inputs, parameters = {}, {}
    for spec in signature.inputs:
        if spec.name in types:
            dtype = types[spec.name]
            shape = [scalars[size_slot(axis)] for axis in spec.axes_for(dtype)]
            inputs[spec.name] = te.placeholder(shape, INDEX if dtype == INDEX else real, spec.name)
        parameters[spec.name] = inputs.get(spec.name)
    for option in signature.options:
        if option.default is not None or option.name in variant.given:
            scalars[option.name] = te.var(option.name, real if option.kind == "float" else INDEX)
        parameters[option.name] = scalars.get(option.name)

    result = operator._parts["body"](**parameters)
    row = te.reduce_axis((0, result.shape[0]), "row")
    outputs = {RESULT: result, TOTAL: te.compute((), lambda: te.sum(result[row], row), "total")}
    for spec in signature.inputs:
        if spec.kind == "labels" and types[spec.name] == INDEX:
            classes = scalars[size_slot(spec.axes[-1])]
            outputs[FAULTS] = _bad_labels(
                inputs[spec.name], classes, parameters["ignore_index"], real
            )
    if variant.gradients:
        given = inputs[UPSTREAM] = te.placeholder(result.shape, real, "upstream")
        step = scalars[UPSTREAM_STEP] = te.var("upstream_step", INDEX)
        upstream = te.compute(result.shape, lambda r: given[r * step], "row_upstream")
        gradients = operator._parts["gradient"](upstream, **parameters)
        outputs |= {gradient_slot(name): gradients[name] for name in variant.gradients}
    return Trace(scalars, inputs, outputs)


def _bad_labels(labels: Any, classes: Any, ignore_index: Any, real: str) -> Any:
    r = te.reduce_axis((0, labels.shape[0]), "row")
    bad = te.all(te.any(labels[r] < 0, labels[r] >= classes), labels[r] != ignore_index)
    return te.compute((), lambda: te.sum(bad.astype(real), r), "bad_labels")


def program(operator: Declared[...], variant: Variant, waits: bool = True) -> Program:
    """Return a variant's program. Unless the call `waits` for it, a bad row gives NaN."""
    traced, signature = trace(operator, variant), operator._signature
    stored = dict(variant.types)
    stored |= {gradient_slot(name): dtype for name, dtype in variant.types}
    inliner = Inliner(variant.compute_type)
    for slot, variable in traced.scalars.items():
        inliner.variables[variable] = argument(slot, inliner.dtype(variable))

    def buffer(slot: str, tensor: Any) -> Buffer:
        shape = tuple(inliner.expression(size, {}) for size in tensor.shape)
        interleaved = signature.has_axis and len(shape) == 2
        dtype = stored.get(slot, variant.compute_type)
        return Buffer(slot, dtype, shape, slot == FAULTS, interleaved, slot == variant.types[0][0])

    for slot, tensor in traced.inputs.items():
        inliner.buffers[tensor.op] = buffer(slot, tensor)
    stores = []
    for slot, tensor in traced.outputs.items():
        target = buffer(slot, tensor)
        axes = axes_of(target.shape)
        stores.append(Store(target, axes, inliner.element(tensor, axes)))
    return Program(signature.slots, tuple(stores if waits else _poisoned(stores)))


def _poisoned(stores: list[Store]) -> list[Store]:
    """Replace the count of bad rows by NaN in those rows' results."""
    results = {store.buffer.name: store for store in stores}
    if FAULTS not in results:
        return stores
    (bad,) = results.pop(FAULTS).value.args[0].args
    rows, total = results[RESULT], results.pop(TOTAL)
    poisoned = [replace(s, value=select(bad, math.nan, s.value)) for s in results.values()]
    summed = reduce("sum", select(bad, math.nan, rows.value), *rows.axes)
    return [*poisoned, replace(total, value=summed)]
