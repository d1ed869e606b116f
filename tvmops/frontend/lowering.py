"""Turns a variant's trace into a function, and that into its program."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmops.frontend.mistakes import explained
from tvmops.frontend.reader import Reader
from tvmops.frontend.recording import STORED_AS, UNROUNDED
from tvmops.frontend.trace import trace
from tvmops.ir.function import Check, Function, Stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    Stride,
    argument,
    axes_of,
    const,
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
from tvmops.runtime.dtypes import FLOATS, INDEX, upstream_type
from tvmops.runtime.faults import LARGEST_PROBABILITY
from tvmops.runtime.parameters import (
    given_slot,
    layout_parameters,
    parameters,
    result_slot,
    step_slot,
    upstream_slot,
)
from tvmops.runtime.signature import TOTAL, Input, Signature, gradient_slot, size_slot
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
    traced, real, types = (
        trace(signature, parts, variant),
        variant.compute_type,
        dict(variant.types),
    )
    reader = Reader(real, traced.scalars, traced.recording, rounds)
    shapes = [reader.shape(tensor) for tensor in traced.results]

    def buffer(name: str, dtype: str, shape: tuple[Node, ...]) -> Buffer:
        return Buffer(name, dtype, shape, interleaved=signature.has_axis and len(shape) == 2)

    inputs = {}
    for spec in (spec for spec in signature.inputs if spec.name in types):
        plain = buffer(spec.name, types[spec.name], reader.shape(traced.inputs[spec.name]))
        # A loss's gradient may be written over its scores, and a user's result over any input.
        of_user = signature.result is None and not variant.gradients and plain.shape in shapes
        reusable = spec is signature.leader if signature.is_loss else of_user
        inputs[spec.name] = replace(plain, reusable=reusable, strides=_strides(spec, plain))
        reader.define(traced.inputs[spec.name], inputs[spec.name])

    results, seeds = [], {}
    for number, (tensor, shape) in enumerate(zip(traced.results, shapes, strict=True)):
        value = reader.element(tensor, axes := axes_of(shape))
        dtype = _result_type(
            tensor, value, real if signature.is_loss else variant.dtype, real, rounds
        )
        results.append(Stage(buffer(result_slot(number), dtype, shape), axes, value))
        held = upstream_type(dtype, variant.dtype, variant.wide_upstream)
        upstream = replace(
            buffer(upstream_slot(number), held, shape), step=argument(step_slot(number))
        )
        given = ~argument(given_slot(number)).equals(0) if len(shapes) > 1 else TRUE
        seeds[results[-1].buffer] = Adjoint(given, (load(upstream, axes, real),))
    function = reader.function(results)

    required = reader.requirements()
    wanted = (inputs[name] for name in variant.gradients)
    goal = Goal(
        real,
        {inputs[name]: names for name, names in traced.axes.items()},
        seeds,
        {b: buffer(gradient_slot(b.name), b.dtype, b.shape) for b in wanted},
        _checks_of_loss(signature, inputs, real) if signature.is_loss else None,
        waits,
        Buffer(TOTAL, real, ()) if signature.is_loss else None,
        tuple(test for test, _ in required),
    )
    named = {argument(size_slot(axis)): axis for axis in signature.axes}
    described = (
        ResultSpec(
            tuple(named.get(size) or formula(size) for size in s.buffer.shape), s.buffer.dtype
        )
        for s in results
    )
    known = CallSpec(
        tuple(described), traced.is_tuple, (), reader.extents(), tuple(r for _, r in required)
    )
    key = repr(
        (variant.types, variant.gradients, variant.wide_upstream, variant.pattern, waits, known)
    )
    return Declaration(signature, structure(function), key, function, goal, known)


def _result_type(tensor: Any, value: Node, usual: str, real: str, rounds: bool) -> str:
    tag = str(tensor.op.tag)
    if tag.startswith(STORED_AS):
        dtype = tag.removeprefix(STORED_AS)
        return dtype if rounds or dtype not in FLOATS else real
    if value.dtype not in FLOATS:
        return value.dtype
    return real if tag == UNROUNDED else usual


def _alike(a: Buffer, b: Buffer) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _strides(spec: Input, buffer: Buffer) -> tuple[Stride, ...]:
    """Return the strides that a call gives. Inputs that broadcast, and hard labels, are dense."""
    if len(buffer.shape) < 2 or len(buffer.shape) != len(spec.axes):
        return ()
    given = {(p.role, p.number): argument(p.name) for p in layout_parameters(spec)}
    jumps = tuple((given[key], given["jump", key[1]]) for key in given if key[0] == "run")
    leading = enumerate(spec.axes[:-1])
    strides = (Stride(given["stride", n], jumps if axis[0] == "*" else ()) for n, axis in leading)
    return *strides, Stride(const(1))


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
