"""`tvmops check`: compares kernels' values and gradients with their references."""

import math
import shlex
from typing import Annotated, Any

import typer

from tvmops.bench.shapes import read_shape
from tvmops.check.case import CaseGroup
from tvmops.check.emulator import Emulator
from tvmops.check.sizes import CaseLayout
from tvmops.check.suite import GroupOutcome, Suite
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table, progress
from tvmops.codegen.toolchain import import_tvm
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.cuda.gpu import Gpu


def check(
    names: selection.Names = None,
    bundle: selection.BundleFolder = None,
    device: selection.Device = "cpu",
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run the CUDA kernels' source on the CPU.")
    ] = False,
    seed: Annotated[int, typer.Option("--seed", metavar="N", min=0, help="Seeds the inputs.")] = 0,
    sets: selection.Sets = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="8x64",
            help="The first input's shape, or sizes by axis name, as in rows=8,cols=64. May be "
            "repeated. The default is shapes that reach every schedule rule.",
        ),
    ] = None,
    as_json: selection.AsJson = False,
) -> None:
    """Check values and gradients in each type, and exit with 1 on a mismatch.

    They are compared with the NumPy reference, or else with the declaration as it is written, and
    float64 gradients also with finite differences.
    """
    selection.check_device(device)
    if emulate and device != "cuda":
        raise InvalidArgumentError(
            "--emulate: this runs the CUDA kernels, so it needs --device cuda."
        )
    operators = [operator for operator, _ in selection.operators(names, bundle)]
    settings = [selection.settings(operator, sets, operators) for operator in operators]
    gpu: Gpu | None = None
    if device == "cuda":
        gpu = Emulator() if emulate else find_gpu(operators[0].__name__)
    where = gpu.name if gpu else "the CPU"
    if bundle is None:  # Many variants may need compiling, and each would start a helper process.
        import_tvm(without_torch=True)
    suites = []
    for operator, own in zip(operators, settings, strict=True):
        signature = operator._signature
        axis = own.get("axis", -1) if signature.has_axis else -1
        texts = selection.shapes(operator, shapes, operators, axis)
        asked = [CaseLayout(*read_shape(signature, text, axis)) for text in texts]
        suites.append(Suite(operator, gpu, seed, own, asked))
    work = [(suite, group) for suite in suites for group in suite.groups]
    results = []
    with progress("Checking", len(work)) as advance:
        for suite, group in work:
            results.append((suite.name, group, suite.run(group)))
            advance()

    words = ["tvmops", "check", *(names or ()), *(["--bundle", str(bundle)] if bundle else [])]
    words += [*(["--device", device] if gpu else []), *["--emulate"] * emulate]
    words += [word for text in sets or () for word in ("--set", text)]
    words += [word for text in shapes or () for word in ("--shape", text)]
    command = shlex.join([*words, "--seed", str(seed)])
    passed = sum(outcome.passed for _, _, outcome in results)
    if as_json:
        print_json(
            {
                "passed": passed == len(results),
                "device": where,
                "seed": seed,
                "command": command,
                "checks": [_record(*result) for result in results],
                "notes": [{"operator": s.name, "note": note} for s in suites for note in s.notes],
            }
        )
    else:
        _print(results, suites)
        print(f"{passed} of {len(results)} checks passed on {where}, with seed {seed}.")
        print(f"To repeat them, run `{command}`.")
    raise typer.Exit(0 if passed == len(results) else 1)


def _print(results: list[tuple[str, CaseGroup, GroupOutcome]], suites: list[Suite]) -> None:
    print_table(
        ("operator", "type", "with", "calls", "shapes", "error / limit", "differences", "result"),
        (
            (
                name,
                group.dtype,
                str(group),
                str(outcome.calls),
                str(len(outcome.shapes)),
                f"{outcome.worst:.3f}" if outcome.worst < 1000 else f"{outcome.worst:.1e}",
                str(outcome.differences or "-"),
                "ok" if outcome.passed else "FAILED",
            )
            for name, group, outcome in results
        ),
    )
    for note in dict.fromkeys(note for suite in suites for note in suite.notes):
        print(f"{', '.join(suite.name for suite in suites if note in suite.notes)}: {note}")
    for _, _, outcome in results:
        for failure in outcome.failures:
            print(failure)


def _record(name: str, group: CaseGroup, outcome: GroupOutcome) -> dict[str, Any]:
    return {
        "operator": name,
        "dtype": group.dtype,
        "with": dict(group.extra),
        "calls": outcome.calls,
        "shapes": outcome.shapes,
        "error_over_limit": outcome.worst if math.isfinite(outcome.worst) else None,
        "worst": outcome.where,
        "differences": outcome.differences,
        "failures": list(map(str, outcome.failures)),
        "passed": outcome.passed,
    }
