"""`tvmops show`."""

from enum import StrEnum
from typing import Annotated

import typer

from tvmops.cli import selection
from tvmops.compiler.bundles import levels_of
from tvmops.compiler.jobs import Job
from tvmops.compiler.toolchain import import_tvm
from tvmops.runtime.dtypes import INDEX, compute_type
from tvmops.runtime.variant import Variant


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
    first, *others = operator._signature.inputs
    types = {first.name: dtype}
    for spec in others:
        if spec.name in extra or not spec.optional:
            usual = dtype if spec.kind == "float" else INDEX
            types[spec.name] = (
                compute_type(dtype) if spec.neutral else extra.get(spec.name) or usual
            )
    given = [
        o.name
        for o in operator._signature.options
        if o.default is None and options.get(o.name) is not None
    ]
    job = Job(
        operator, Variant(tuple(types.items()), tuple(given), (first.name,)), levels_of(target)[0]
    )
    import_tvm()
    from tvmops.compiler import listings

    comment = "//" if job.is_cuda and stage is Stage.source else "#"
    print(f"{comment} {name} for {job.level}: {job.variant}")
    print(
        {
            Stage.te: listings.declared,
            Stage.schedule: listings.scheduled,
            Stage.source: listings.assembly,
        }[stage](job)
    )
