"""`tvmops build`: compiles operators into a bundle."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tvmops.artifacts import bundles
from tvmops.check import stored
from tvmops.cli import selection
from tvmops.cli.output import print_json, progress
from tvmops.codegen.jobs import Job
from tvmops.errors import InvalidArgumentError
from tvmops.frontend import bundling
from tvmops.frontend.declaration import Declared, UserOperator
from tvmops.ops import BUILT_IN


def build(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder.")
    ],
    names: selection.Names = None,
    targets: selection.Targets = None,
    dtypes: selection.Types = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    derivatives: Annotated[
        bool, typer.Option("--derivatives", help="Add tangents, second derivatives and vmap.")
    ] = False,
    log_dir: selection.LogFolder = None,
    as_json: selection.AsJson = False,
) -> None:
    """Compile operators into a bundle, which loads without TVM or a compiler.

    The default types are float32 and bfloat16. Every option's value is covered, and so are inputs
    of the first one's type, with float32 for its parameters or for all the others.
    `--with labels:float64` adds another type, and
    `--set mode=fast` a value of a str option that is not a Literal. Your own operators get a few
    samples for `tvmops check --bundle`, in which a number has the value that `--set` gives.
    """
    operators = list(dict.fromkeys(selection.declared(name) for name in names or BUILT_IN))
    extra, settings = selection.coverage(operators, withs, sets)
    types = selection.dtypes(dtypes) or bundling.DEFAULT_TYPES
    start, folders = time.monotonic(), selection.log_folders(log_dir)
    jobs = bundling.plan(operators, targets or ["cpu"], types, extra, settings)
    jobs = [job for job in jobs if names or bundling.is_usual(job)]
    origins = {operator.__name__: bundling.origin(operator) for operator in operators}
    samples = {}
    for operator in (operator for operator in operators if isinstance(operator, UserOperator)):
        try:
            samples[operator.__name__] = _samples(
                operator, jobs, selection.settings(operator, sets, operators)
            )
        except InvalidArgumentError as error:
            print(f"{error} So the bundle gets no samples to check it with.", file=sys.stderr)
    tuned = bundling.tuned(operators, jobs, folders)
    jobs += tuned + (bundling.derived(operators, jobs) if derivatives else [])
    with progress("Compiling kernels", len(jobs)) as advance:
        manifest = bundles.build(jobs, output, advance, origins, samples)
    seconds = time.monotonic() - start
    levels = [module.target for module in manifest.modules]
    if as_json:
        print_json(
            {
                "folder": str(output),
                "targets": levels,
                "kernels": len(jobs),
                "tuned": len(tuned),
                "seconds": seconds,
            }
        )
    else:
        kernels = f"{len(jobs)} kernels" + (f" ({len(tuned)} tuned)" if tuned else "")
        print(f"Built {output}: {kernels} for {', '.join(levels)} in {seconds:.0f} s.")


def _samples(operator: Declared[...], jobs: list[Job], settings: dict[str, Any]) -> bytes:
    """Every variant gets samples, so only the numbers among the settings are fixed."""
    held = list(dict.fromkeys(job.variant for job in jobs if job.name == operator.__name__))
    choices = {option.name for option in operator._signature.options if option.is_choice}
    return stored.pack(operator, held, {n: v for n, v in settings.items() if n not in choices})
