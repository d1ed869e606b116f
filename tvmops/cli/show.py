"""`tvmops show`."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from tvmops.cli import selection
from tvmops.compiler.bundles import levels_of, possible
from tvmops.compiler.jobs import Job
from tvmops.compiler.toolchain import import_tvm
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.variant import plain_variant


class Stage(StrEnum):
    te = "te"
    schedule = "schedule"
    source = "source"


def show(
    name: Annotated[str, typer.Argument(metavar="OP")],
    target: Annotated[
        str,
        typer.Option(
            "--target",
            metavar="T",
            help="native, cpu (its widest level), a level such as x86-64-v3, or cuda.",
        ),
    ] = "native",
    stage: Annotated[
        Stage, typer.Option(help="The declaration's loops, the rules and their loops, or the code.")
    ] = Stage.te,
    dtype: Annotated[
        str, typer.Option("--dtype", metavar="T", help="The first input's type.")
    ] = "float32",
    sets: selection.Sets = None,
    withs: selection.Withs = None,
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
    wanted = [variant, replace(variant, gradients=(signature.leader.name,))]
    job = Job(operator, possible(operator, wanted)[-1], levels_of(target)[0])
    import_tvm()
    from tvmops.compiler import listings

    comment = "//" if job.is_cuda and stage is Stage.source else "#"
    print(f"{comment} {name} for {job.level}: {job.variant}")
    print(
        {
            Stage.te: lambda job: listings.declared(operator, job.variant),
            Stage.schedule: listings.scheduled,
            Stage.source: listings.assembly,
        }[stage](job)
    )
