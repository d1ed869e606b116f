"""A kernel as text, at each stage of compiling."""

import itertools
from collections.abc import Mapping
from typing import Any

from tvm import te

from tvmops.cli.plan import PlanListing
from tvmops.codegen import cuda_codegen, llvm_codegen
from tvmops.codegen.jobs import Job
from tvmops.frontend.declaration import Declared
from tvmops.frontend.lowering import declaration
from tvmops.frontend.recording import Recurrence
from tvmops.frontend.trace import trace
from tvmops.ir.graph import TRUE
from tvmops.ir.printer import formulas, words
from tvmops.passes import pipeline
from tvmops.runtime.variant import Variant
from tvmops.schedules import cuda
from tvmops.schedules.choice import Choice, choose
from tvmops.schedules.cpu import RULES, kernel
from tvmops.schedules.cuda.kernels import kernels


def summary(job: Job, scalars: Mapping[str, Any] | None) -> str:
    """Return the stages' formulas, and the plan for a call's sizes and options, if given."""
    function = job.program().function
    lines = formulas(function)
    if scalars is None:
        return "\n".join([*lines, "", "# For the plan of a call, add --shape."])
    return "\n".join([*lines, "", *PlanListing(function, scalars).lines(_choices(job))])


def declared(operator: Declared[...], variant: Variant) -> str:
    """Return the TE stages as plain loops, with any gradient that is written by hand."""
    traced = trace(operator._signature, operator._parts, variant)
    calls = traced.recording.hand_written[-1:] if "gradient" in operator._parts else []
    written = (t for call in calls for t in (*call.upstreams, *call.gradients))
    specials = traced.recording.specials
    others = [op.output(0) for op in specials] + [t for own in specials.values() for t in own.parts]
    others += [own.old for own in specials.values() if isinstance(own, Recurrence)]
    tensors = (*traced.inputs.values(), *traced.results, *written, *others)
    unique = {(tensor.op, tensor.value_index): tensor for tensor in tensors}
    sizes = [variable for variable, _ in traced.recording.sizes]
    return te.create_prim_func([*unique.values(), *traced.scalars.values(), *sizes]).script()


def after_passes(operator: Declared[...], job: Job) -> str:
    """Return the function as it is declared, and after each pass that changes it."""
    read = declaration(operator._signature, operator._parts, job.variant, waits=not job.is_cuda)
    lines = ["# As declared:", *(last := formulas(read.function))]
    for name, function in pipeline.run(read.function, read.goal):
        text = formulas(function)
        lines += (
            ["", f"# After {name}: the same."] if text == last else ["", f"# After {name}:", *text]
        )
        last = text
    return "\n".join(lines)


def _choices(job: Job) -> list[Choice[Any]]:
    if job.is_cuda:
        return choose(program := job.program(), cuda.rules_for(program), knobs=job.knobs)
    return choose(job.program(), RULES, llvm_codegen.machine_for(job), knobs=job.knobs)


def scheduled(job: Job) -> str:
    """Return the rules in order, each with its condition, and then their loops."""
    choices = _choices(job)
    if job.is_cuda:
        functions = list(kernels(choices, job.knobs.known)[0].values())
    else:
        functions = list(
            kernel.functions("kernel", job.program(), choices, job.knobs.known).values()
        )
    lines = ["# Of neighbouring rules for the same work, the first whose condition holds runs."]
    for (rule, condition), group in itertools.groupby(
        enumerate(choices), lambda c: (c[1].rule, c[1].condition)
    ):
        steps = ", ".join(str(number) for number, _ in group)
        lines.append(
            f"# {rule}: step {steps}" + ("" if condition is TRUE else f", if {words(condition)}")
        )
    return "\n".join([*lines, *(function.script() for function in functions)])


def assembly(job: Job) -> str:
    """Return the CPU's assembly, or the CUDA C."""
    if job.is_cuda:
        return cuda_codegen.source(job.program(), job.knobs)[0]
    lines = (
        llvm_codegen.compiled(job)
        .inspect_source("asm")
        .partition(".section\t.debug")[0]
        .splitlines()
    )
    return "\n".join(
        line for line in lines if not line.lstrip().startswith(("#", ".loc", ".Ltmp", ".cfi"))
    )
