"""A kernel as text, at each stage of compiling."""

import itertools
from typing import Any

from tvm import te

from tvmops.compiler import codegen, cuda_codegen
from tvmops.compiler.graph import TRUE, Node
from tvmops.compiler.jobs import Job
from tvmops.compiler.trace import program, trace
from tvmops.schedules import cuda
from tvmops.schedules.choice import Choice, choose
from tvmops.schedules.cpu import RULES, kernel
from tvmops.schedules.cuda.kernels import kernels

_SIGNS = {"lt": "<", "le": "<=", "eq": "==", "and": "and", "or": "or"}


def declared(job: Job) -> str:
    """Return the TE stages as plain loops."""
    traced = trace(job.operator, job.variant)
    arguments = [*traced.inputs.values(), *traced.outputs.values(), *traced.scalars.values()]
    return te.create_prim_func(arguments).script()


def scheduled(job: Job) -> str:
    """Return the rules in order, each with its condition, and then their loops."""
    traced = program(job.operator, job.variant, waits=not job.is_cuda)
    choices: list[Choice[Any]]
    if job.is_cuda:
        choices = choose(traced, cuda.RULES)
        functions = list(kernels(choices)[0].values())
    else:
        choices = choose(traced, RULES, codegen.machine_for(job))
        functions = [kernel.function(traced, choices)]
    lines = ["# Of neighbouring rules for the same work, the first whose condition holds runs."]
    for (rule, condition), group in itertools.groupby(
        enumerate(choices), lambda c: (c[1].rule, c[1].condition)
    ):
        steps = ", ".join(str(number) for number, _ in group)
        lines.append(
            f"# {rule}: step {steps}" + ("" if condition is TRUE else f", if {_words(condition)}")
        )
    return "\n".join([*lines, *(function.script() for function in functions)])


def assembly(job: Job) -> str:
    """Return the CPU's assembly, or the CUDA C."""
    if job.is_cuda:
        return cuda_codegen.source(program(job.operator, job.variant, waits=False))[0]
    lines = (
        codegen.compiled(job).inspect_source("asm").partition(".section\t.debug")[0].splitlines()
    )
    return "\n".join(
        line for line in lines if not line.lstrip().startswith(("#", ".loc", ".Ltmp", ".cfi"))
    )


def _words(node: Node) -> str:
    if not node.args:
        return str(node.data).lstrip("@#")
    if node.op == "not":
        return f"not {_words(node.args[0])}"
    return "(" + f" {_SIGNS.get(node.op, node.op)} ".join(map(_words, node.args)) + ")"
