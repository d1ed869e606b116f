"""`tvmops export`: compiles operators into a library for C and TVM."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tvmops.artifacts import exports
from tvmops.cli import selection
from tvmops.cli.output import print_json, progress
from tvmops.frontend import bundling


def export(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="OP...", help="Built-in names, file.py:name or package.module:name."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.so", help="The library to write.")
    ],
    targets: selection.Targets = None,
    dtypes: selection.Types = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    log_dir: selection.LogFolder = None,
    as_json: selection.AsJson = False,
) -> None:
    """Compile operators into one shared library and its header, for C, TVM and tvm-ffi.

    It holds the types that a bundle would. Numbers are given at each call. A bool, str or static
    option is fixed at its default, or at the value that `--set` gives.
    """
    exports.check_destination(output)
    operators = list(dict.fromkeys(map(selection.declared, names)))
    extra, settings = selection.coverage(operators, withs, sets)
    choices = {o.name for op in operators for o in op._signature.options if o.is_choice}
    for name in settings.keys() - choices:
        print(f"--set: {name} is given at each call, so its value here is unused.", file=sys.stderr)
    types = selection.dtypes(dtypes) or bundling.DEFAULT_TYPES
    start, folders = time.monotonic(), selection.log_folders(log_dir)
    jobs = bundling.plan(operators, targets or ["cpu"], types, extra, settings, fixed=True)
    jobs += (tuned := bundling.tuned(operators, jobs, folders))
    with progress("Compiling kernels", len(jobs)) as advance:
        entries = exports.build(jobs, output, advance)
    seconds, header = time.monotonic() - start, output.with_suffix(".h")
    levels, calls = list(dict.fromkeys(job.level for job in jobs)), [e.usage for e in entries]
    if as_json:
        files = {"library": str(output), "header": str(header), "functions": calls}
        counts = {"kernels": len(jobs), "tuned": len(tuned), "seconds": seconds}
        print_json({**files, "targets": levels, **counts})
    else:
        kernels = f"{len(jobs)} kernels" + (f" ({len(tuned)} tuned)" if tuned else "")
        print(f"Wrote {output} and {header}: {kernels} for {', '.join(levels)} in {seconds:.0f} s.")
        print(*(f"    {call}" for call in calls), sep="\n")
