"""Turns a variant's formulas into its program."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmops.frontend.formulas import array, formulas_of
from tvmops.frontend.mistakes import explained
from tvmops.ir.function import Check, Function
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    argument,
    axes_of,
    in_range,
    load,
    select,
    walk,
)
from tvmops.ir.program import Program, formula, structure
from tvmops.passes import fuse, pipeline
from tvmops.passes.pipeline import Goal
from tvmops.passes.residuals import residuals_of
from tvmops.runtime.call_spec import CallSpec, ResultSpec
from tvmops.runtime.dtypes import INDEX, upstream_type
from tvmops.runtime.faults import LARGEST_PROBABILITY
from tvmops.runtime.parameters import (
    given_slot,
    parameters,
    step_slot,
    upstream_slot,
)
from tvmops.runtime.signature import TOTAL, Signature, gradient_slot, size_slot
from tvmops.runtime.variant import Variant
from tvmops.transforms.adjoint import Adjoint


@dataclass(frozen=True)
class Declaration:
    """One variant as it was read. Two that give the same program are equal."""

    signature: Signature
    structure: str
    key: str
    function: Function = field(compare=False)
    goal: Goal = field(compare=False)
    spec: CallSpec = field(compare=False)  # What is known of it before the passes.


def program(
    signature: Signature,
    parts: Mapping[str, Any],
    variant: Variant,
    waits: bool = True,
    rounds: bool = True,
) -> Program:
    """Return a variant's program. Unless the call `waits` for it, bad data gives NaN.

    Without `rounds`, no value is rounded to a narrower float.
    """
    with explained(signature.name):
        return _lowered(declaration(signature, parts, variant, waits, rounds))


@functools.lru_cache(64)  # A body that may have changed is traced again at each call.
def _lowered(declared: Declaration) -> Program:
    after = dict(pipeline.run(declared.function, declared.goal))
    *_, function = after.values()
    nests = fuse.nests(function)
    unsafe = fuse.still_needed(nests)
    results = []
    for result, stage in zip(declared.spec.results, declared.function.results, strict=True):
        fitting = (b for b in declared.goal.axes if b.reusable and _alike(b, stage.buffer))
        names = tuple(buffer.name for buffer in fitting if buffer not in unsafe[stage.buffer])
        results.append(replace(result, overwrites=names))
    bounds = tuple(check.bound for check in after["bounds"].checks if check.bound)
    residuals = (
        ResultSpec(tuple(formula(select(when, size, 0)) for size in buffer.shape), buffer.dtype)
        for buffer, when in residuals_of(nests).items()
    )
    spec = replace(declared.spec, results=tuple(results), bounds=bounds, residuals=tuple(residuals))
    rounds = any(node.op == "rounded" for node in walk(s.value for s in declared.function.stages))
    return Program(parameters(declared.signature, spec), function, spec, declared.structure, rounds)


def declaration(
    signature: Signature,
    parts: Mapping[str, Any],
    variant: Variant,
    waits: bool = True,
    rounds: bool = True,
) -> Declaration:
    read, real = formulas_of(signature, parts, variant, rounds), variant.compute_type
    function, inputs, results, seeds = read.function, read.inputs, read.function.results, {}
    for number, stage in enumerate(results):
        held = upstream_type(stage.buffer.dtype, variant.dtype, variant.wide_upstream)
        upstream = array(signature, upstream_slot(number), held, stage.buffer.shape)
        upstream = replace(upstream, step=argument(step_slot(number)))
        given = ~argument(given_slot(number)).equals(0) if len(results) > 1 else TRUE
        seeds[stage.buffer] = Adjoint(given, (load(upstream, stage.axes, real),))
    wanted = (inputs[name] for name in variant.gradients)
    goal = Goal(
        real,
        {inputs[name]: names for name, names in read.axes.items()},
        seeds,
        {b: array(signature, gradient_slot(b.name), b.dtype, b.shape) for b in wanted},
        _checks_of_loss(signature, inputs, real) if signature.is_loss else None,
        waits,
        Buffer(TOTAL, real, ()) if signature.is_loss else None,
        tuple(test for test, _ in read.required),
    )
    named = {argument(size_slot(axis)): axis for axis in signature.axes}
    described = (
        ResultSpec(
            tuple(named.get(size) or formula(size) for size in s.buffer.shape), s.buffer.dtype
        )
        for s in results
    )
    known = CallSpec(
        tuple(described), read.is_tuple, (), read.extents, tuple(r for _, r in read.required)
    )
    key = repr(
        (variant.types, variant.gradients, variant.wide_upstream, variant.pattern, waits, known)
    )
    return Declaration(signature, structure(function), key, function, goal, known)


def _alike(a: Buffer, b: Buffer) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _checks_of_loss(
    signature: Signature, inputs: Mapping[str, Buffer], real: str
) -> tuple[Check, ...]:
    """Check that hard labels are classes, and that probabilities are such where they are read."""
    scores, labels = (inputs[spec.name] for spec in signature.inputs[:2])
    row, column = axes_of(scores.shape)
    checks, read = [], TRUE
    if labels.dtype == INDEX:
        column = load(labels, (row,))
        kept, valid = ~column.equals(argument("ignore_index")), in_range(column, scores.shape[1])
        checks.append(Check(kept & ~valid, row, 1))
        read = kept & valid
    if signature.inputs[0].probabilities:
        p = load(scores, (row, column), real)
        bad = read & ((p < 0) | (p > LARGEST_PROBABILITY))
        checks.append(Check(bad, row * scores.shape[1] + column, 0))
    return tuple(checks)
