"""`tvmops check`."""

import math
from typing import Annotated, Any

import typer

from tvmops.check import suite
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table, progress
from tvmops.compiler.toolchain import import_tvm
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.cuda.places import find_gpu


def check(
    names: selection.Names = None,
    bundle: selection.BundleFolder = None,
    device: selection.Device = "cpu",
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run the CUDA kernels' source on the CPU.")
    ] = False,
    seed: Annotated[int, typer.Option("--seed", metavar="N", min=0, help="Seeds the inputs.")] = 0,
    as_json: selection.AsJson = False,
) -> None:
    """Compare values and gradients with the NumPy reference, and exit with 1 on a mismatch."""
    selection.check_device(device)
    if emulate and device != "cuda":
        raise InvalidArgumentError(
            "--emulate: this runs the CUDA kernels, so it needs --device cuda."
        )
    operators = selection.operators(names, bundle)
    gpu: Gpu | None = None
    if device == "cuda":
        gpu = Emulator() if emulate else find_gpu(operators[0][0].__name__)
    where = gpu.name if gpu else "the CPU"
    if bundle is None:
        import_tvm()  # Many variants may need compiling, and each would start a helper process.
    work = [(op, declared, group) for op, declared in operators for group in suite.groups(op)]
    results = []
    with progress("Checking", len(work)) as advance:
        for operator, declared, group in work:
            placed = OnGpu(operator, gpu) if gpu else operator
            results.append((operator.__name__, group, suite.run(placed, declared, group, seed)))
            advance()
    failed = [(name, group, outcome) for name, group, outcome in results if not outcome.passed]
    if as_json:
        print_json(
            {
                "passed": not failed,
                "device": where,
                "seed": seed,
                "checks": [_record(*r) for r in results],
            }
        )
    else:
        print_table(
            ("operator", "type", "with", "calls", "error / limit", "result"),
            (
                (
                    name,
                    g.dtype,
                    str(g),
                    str(o.calls),
                    f"{o.worst:.3f}",
                    "ok" if o.passed else "FAILED",
                )
                for name, g, o in results
            ),
        )
        for name, group, outcome in failed:
            print(
                f"{name}: in {group.dtype}, the {outcome.where} is off by "
                f"{outcome.worst:.3g} times the limit."
            )
        passed = len(results) - len(failed)
        print(f"{passed} of {len(results)} checks passed on {where}, with seed {seed}.")
    raise typer.Exit(1 if failed else 0)


def _record(name: str, group: suite.Group, outcome: suite.Outcome) -> dict[str, Any]:
    return {
        "operator": name,
        "dtype": group.dtype,
        "with": dict(group.extra),
        "calls": outcome.calls,
        "error_over_limit": outcome.worst if math.isfinite(outcome.worst) else None,
        "worst": outcome.where,
        "passed": outcome.passed,
    }
