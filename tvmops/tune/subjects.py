"""Turns an operator and a shape into what a job tunes, and finds the rules that can run it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmops.artifacts.records import Subject, row_range
from tvmops.check.samples import inputs_by_row, inputs_for
from tvmops.codegen.jobs import Job
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.declaration import Declared
from tvmops.frontend.workload import Workload
from tvmops.ir.graph import TRUE, argument, const, substitute
from tvmops.runtime.backend import Shape
from tvmops.runtime.cuda.launches import H100_SHARED_LIMIT, SHARED_LIMIT
from tvmops.runtime.extents import check_extents, check_requirements
from tvmops.runtime.formulas import names_in
from tvmops.runtime.options import check_options
from tvmops.runtime.plan import Request, request, scalars_of
from tvmops.runtime.signature import size_slot
from tvmops.runtime.tuning import Settings
from tvmops.runtime.variant import plain_variant
from tvmops.schedules import knobs

SAMPLE_ELEMENTS = 1 << 20
SAMPLE_ROWS = 37  # At most. No vector divides it.


@dataclass(frozen=True, eq=False)
class TuningTask:
    """One call to tune, for one target."""

    operator: Declared[...]
    subject: Subject
    request: Request
    sample: Mapping[str, np.ndarray]
    shapes: Mapping[str, Shape]

    def job(self, settings: Settings | None) -> Job:
        """Return a candidate's kernel, or with None, the default one."""
        subject = self.subject
        plain = Job(self.operator, subject.variant, subject.target)
        tuning = None if settings is None else subject.tuning(settings)
        source = self.operator._source(subject.variant, waits=not plain.is_cuda)
        return Job(source, replace(subject.variant, tuning=tuning), subject.target)

    def space(self) -> knobs.Space:
        """Return the knobs of each rule that can run this call."""
        from tvmops.codegen import llvm_codegen
        from tvmops.schedules import cpu, cuda
        from tvmops.schedules.choice import choose

        job = self.job(None)
        scalars = scalars_of(self.operator._signature, self.request.sizes, self.request.options)
        scalars |= {SHARED_LIMIT: H100_SHARED_LIMIT}
        known = {argument(name): const(n) for name, n in scalars.items() if isinstance(n, int)}
        program, space = job.program(), {}
        rules: Any = (
            (cuda.rules_for(program),)
            if job.is_cuda
            else (cpu.RULES, llvm_codegen.machine_for(job))
        )
        for rule, values in (knobs.CUDA if job.is_cuda else knobs.CPU).items():
            choices = choose(program, *rules, knobs=knobs.Knobs({knobs.RULE: rule}, known))
            if any(c.rule == rule and substitute(c.active, known) is TRUE for c in choices):
                space[rule] = values
        return space


def call_of(
    operator: Declared[...], work: Workload, wrt: tuple[str, ...], target: str
) -> TuningTask:
    signature, shape = operator._signature, work.shape
    if not math.prod(shape):
        raise InvalidArgumentError(f"--shape: {'x'.join(map(str, shape))} has no elements to time.")
    options = check_options(signature, work.options)
    by_row = inputs_by_row(signature, shape, work.others)
    rows = min(max(SAMPLE_ELEMENTS // math.prod(shape[1:]), 2), SAMPLE_ROWS)
    classes_first = signature.has_axis and options["axis"] in (0, -len(shape))
    shorter = by_row and not classes_first and rows + 1 < shape[0]
    # Fewer rows might fail a requirement that the call's own count passes.
    spec = operator._spec(plain_variant(signature, work.dtype, work.extra, options), lambda: None)
    tested = {name for requirement in spec.requirements for name in names_in(requirement.test)}
    shorter = shorter and tested.isdisjoint(map(size_slot, signature.inputs[0].axes[:1]))
    sample = inputs_for(operator, replace(work, shape=(rows, *shape[1:])) if shorter else work)
    shapes = {name: array.shape for name, array in sample.items()}
    if shorter:
        shapes |= {name: (shape[0], *s[1:]) for name, s in shapes.items() if name in by_row}
    layouts = tuple((shapes[n], sample[n].dtype) if n in sample else None for n in operator._names)
    asked = request(signature, layouts, tuple(map(operator._names.index, wrt)), options)
    for check in check_requirements, check_extents:
        check(signature.name, spec, scalars_of(signature, asked.sizes, options))
    changed = {o.name: options[o.name] for o in signature.options if options[o.name] != o.default}
    subject = Subject(
        operator.__name__,
        operator._identity(asked.variant),
        target,
        asked.variant,
        shape,
        " ".join(f"{name}={value}" for name, value in changed.items()),
        asked.extent,
        row_range(asked.extent.rows),
    )
    return TuningTask(operator, subject, asked, sample, shapes)
