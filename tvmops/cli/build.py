"""`tvmops build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tvmops.cli import selection
from tvmops.cli.output import print_json, progress
from tvmops.compiler import bundles
from tvmops.ops import BUILT_IN


def build(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder.")
    ],
    names: selection.Names = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="T",
            help="cpu (portable, the default), native, cuda, or a chip: cuda:sm_90.",
        ),
    ] = None,
    dtypes: selection.Types = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    as_json: selection.AsJson = False,
) -> None:
    """Compile operators into a bundle, which loads without TVM or a compiler.

    The default types are float32 and bfloat16. Every option's value is always covered, and so are
    inputs of the first one's type or of float32. `--with labels:float64` adds another type.
    """
    operators = [selection.declared(name) for name in names or BUILT_IN]
    extra: dict[str, list[str]] = {}
    for operator in operators:
        selection.settings(operator, sets)
        for text in withs or ():
            for name, dtype in selection.extra_inputs(operator, [text]).items():
                extra.setdefault(name, []).extend([dtype] if dtype else [])
    types = selection.dtypes(dtypes) or bundles.DEFAULT_TYPES
    jobs = bundles.plan(operators, targets or ["cpu"], types, extra)
    start = time.monotonic()
    with progress("Compiling kernels", len(jobs)) as advance:
        manifest = bundles.build(jobs, output, advance)
    seconds = time.monotonic() - start
    levels = [module.target for module in manifest.modules]
    if as_json:
        print_json(
            {"folder": str(output), "targets": levels, "kernels": len(jobs), "seconds": seconds}
        )
    else:
        print(f"Built {output}: {len(jobs)} kernels for {', '.join(levels)} in {seconds:.0f} s.")
