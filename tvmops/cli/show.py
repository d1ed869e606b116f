"""`tvmops show`: prints a kernel at one stage of compiling."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from tvmops.artifacts import lookup
from tvmops.artifacts.records import Record
from tvmops.bench.gradients import check_wrt, wanted_gradients
from tvmops.bench.workloads import described
from tvmops.cli import selection
from tvmops.codegen.jobs import Job
from tvmops.codegen.toolchain import import_tvm
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.bundling import levels_of, possible
from tvmops.frontend.workload import Workload
from tvmops.runtime.plan import scalars_of
from tvmops.runtime.variant import plain_variant
from tvmops.tune.subjects import call_of


class View(StrEnum):
    plan = "plan"
    te = "te"
    passes = "passes"
    schedule = "schedule"
    source = "source"


def show(
    name: Annotated[
        str,
        typer.Argument(metavar="OP", help="A built-in name, file.py:name or package.module:name."),
    ],
    target: Annotated[
        str,
        typer.Option(
            "--target",
            metavar="T",
            help="native, cpu (its widest level), a level such as x86-64-v3, or cuda.",
        ),
    ] = "native",
    stage: Annotated[
        View,
        typer.Option(
            help="The formulas and their plan, the declaration's loops, the formulas after each "
            "pass, the rules and their loops, or the code."
        ),
    ] = View.plan,
    dtype: Annotated[
        str, typer.Option("--dtype", metavar="T", help="The first input's type.")
    ] = "float32",
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    wrts: selection.Wrts = None,
    shape: Annotated[
        str | None,
        typer.Option(
            "--shape",
            metavar="512x50257",
            help="Show the plan, and the tuned kernel, for this shape.",
        ),
    ] = None,
    log_dir: selection.LogFolder = None,
) -> None:
    """Print the kernel for an operator's value and gradient, at one stage of compiling."""
    operator = selection.declared(name)
    selection.dtypes([dtype])
    options, extra = selection.settings(operator, sets), selection.extra_inputs(operator, withs)
    signature = operator._signature
    for option in signature.options:
        if option.required and option.is_choice and option.name not in options:
            raise InvalidArgumentError(
                f"{signature.name}: {option.name} selects the kernel and has no default. Give it "
                f"as --set {option.name}=VALUE."
            )
    variant = plain_variant(signature, dtype, extra, options)
    work = Workload((), None, dtype, extra, options, wrt=selection.gradients(operator, wrts))
    check_wrt(operator, work)
    wanted = wanted_gradients(operator, work)
    ordered = tuple(name for name in operator._names if name in wanted)
    (variant,) = possible(operator, [replace(variant, gradients=ordered)])
    level = levels_of(target)[0]
    folders, record, scalars = selection.log_folders(log_dir), None, None
    if shape:
        selection.check_shape(signature, shape, options.get("axis", -1))
        (work,) = described(operator, [shape], [dtype], extra, options, "cpu")
        call = call_of(operator, work, variant.gradients, level)
        subject, scalars = (
            call.subject,
            scalars_of(signature, call.request.sizes, call.request.options),
        )
        variant = subject.variant
        record = lookup.best(
            signature.name, operator._identity, level, variant, subject.extent, folders
        )
    job = Job(operator, replace(variant, tuning=record.tuning) if record else variant, level)
    import_tvm(without_torch=True)
    from tvmops.cli import kernel_text

    comment = "//" if job.is_cuda and stage is View.source else "#"
    print(f"{comment} {name} for {job.level}: {job.variant}")
    print(f"{comment} It uses {_words(record) if record else 'the default schedule'}.")
    for other in [] if shape else lookup.in_use(signature.name, operator._identity, level, folders):
        if other.subject.variant == variant:
            sizes = "x".join(map(str, other.subject.shape))
            print(f"{comment} With --shape {sizes}: {_words(other)}.")
    if shape and not record:
        for old in lookup.stale(signature.name, operator._identity, level, variant, folders):
            if old.tuning.fits(level, subject.extent):
                print(f"{comment} Record {old.name} is stale: the declaration has changed since.")
    print(
        {
            View.plan: lambda job: kernel_text.summary(job, scalars),
            View.passes: lambda job: kernel_text.after_passes(operator, job),
            View.te: lambda job: kernel_text.declared(operator, job.variant),
            View.schedule: kernel_text.scheduled,
            View.source: kernel_text.assembly,
        }[stage](job)
    )


def _words(record: Record) -> str:
    fewest, most = record.subject.row_range
    settings = " ".join(f"{name}={value}" for name, value in record.settings)
    return (
        f"tuning record {record.name}, for {fewest} to {most} rows, measured at "
        f"{record.speedup:.2f}x the default ({settings})"
    )
