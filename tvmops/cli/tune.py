"""`tvmops tune`: searches for faster schedules, and logs those that win."""

import functools
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tvmops.artifacts import logs
from tvmops.bench import workloads
from tvmops.bench.gradients import wanted_gradients
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table, status
from tvmops.codegen.compilers import Compilers, check_tools
from tvmops.codegen.toolchain import import_tvm
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.frontend.bundling import levels_of
from tvmops.frontend.declaration import Declared
from tvmops.frontend.workload import Workload
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.tune.job import Progress, Tuner
from tvmops.tune.runners import open_runner
from tvmops.tune.subjects import call_of

UNSTEADY = 1.5  # A mean that is this many times the median comes from stalls.
LEAST_SHARE = 15.0  # Seconds. With less, a call would get no result, so later ones wait instead.
WINDING_UP = 1.0  # Seconds of the budget that are kept for starting Python and stopping helpers.


def tune(
    names: Annotated[
        list[str],
        typer.Argument(metavar="OP", help="Built-in names, file.py:name or package.module:name."),
    ],
    shapes: selection.Shapes = None,
    dtypes: selection.Types = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="T",
            help="cpu or cuda, or the level or chip that the host must have. The default is this "
            "processor, or what the key's servers have.",
        ),
    ] = None,
    budget: Annotated[
        float, typer.Option("--budget", metavar="SECONDS", help="Wall time for the whole job.")
    ] = 60,
    log_dir: Annotated[
        Path | None,
        typer.Option(
            "--log-dir", metavar="DIR", help="Where the logs go, in place of your own folder."
        ),
    ] = None,
    tracker: Annotated[
        str | None, typer.Option("--tracker", metavar="HOST:PORT", help="Measure on its servers.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="NAME", help="Which of the tracker's servers.")
    ] = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    wrts: selection.Wrts = None,
    as_json: selection.AsJson = False,
) -> None:
    """Search for faster schedules at your shapes, forward and gradient, and log what wins.

    Later calls and builds use the result. Run the same command again to go on searching.
    """
    deadline = time.monotonic() + budget - WINDING_UP
    if not 0 < budget < math.inf:
        raise InvalidArgumentError(
            f"--budget: the value is {budget:g}, but must be over 0 seconds."
        )
    levels = levels_of(target) if target else ()
    device = ("cuda" if levels[0].startswith(PORTABLE) else "cpu") if levels else None
    folder, done = log_dir or logs.own_folder(), []

    with Compilers() as compilers, open_runner(tracker, key, device) as runner:
        host = runner.host.target
        if target not in (None, "cpu", "native", PORTABLE, host):
            raise UnavailableError(
                f"--target: the value is {target}, but the host that measures is {host}. Leave it "
                "out, or tune on a host of that kind."
            )
        print(f"Tuning on {host} for up to {budget:g} s.", file=sys.stderr, flush=True)
        operators = list(dict.fromkeys(map(selection.declared, names)))
        chosen = _work(operators, shapes or (), selection.dtypes(dtypes), sets, withs, wrts, host)
        calls = [call_of(*each, host) for each in chosen]
        check_tools([calls[0].job(None)])
        import_tvm(without_torch=True)
        with status() as show:
            report = functools.partial(_report, show, deadline)
            tuners = {call: Tuner(call, runner, compilers, folder, report) for call in calls}
            waiting = sorted(calls, key=lambda call: tuners[call].has_result)
            while waiting:
                weights = [2 if call.subject.variant.gradients else 1 for call in waiting]
                share = max((deadline - time.monotonic()) * weights[0] / sum(weights), LEAST_SHARE)
                done.append(tuners[waiting.pop(0)].run(min(time.monotonic() + share, deadline)))

    if as_json:
        print_json({"target": host, "log_dir": str(folder), "results": list(map(_summary, done))})
    else:
        _print(done, host, folder)
    if not any(progress.result for progress in done):
        raise UnavailableError(
            f"{operators[0].__name__}: the job ended with no result. If no candidate failed, run "
            "it again with a larger --budget. Trials that were logged are not repeated."
        )


def _work(
    operators: Sequence[Declared[...]],
    shapes: Sequence[str],
    dtypes: Sequence[str],
    sets: Sequence[str] | None,
    withs: Sequence[str] | None,
    wrts: Sequence[str] | None,
    host: str,
) -> list[tuple[Declared[...], Workload, tuple[str, ...]]]:
    """Return each call and its gradients. For a shape: training's, the first input's, and none.

    `--wrt` takes the place of the first two. Workloads that differ only in their values or targets
    are one call, since a record serves any values.
    """
    device, found = "cuda" if host.startswith(PORTABLE) else "cpu", []
    for op in operators:
        options = selection.settings(op, sets, operators)
        extra = selection.extra_inputs(op, withs, operators)
        named = selection.gradients(op, wrts, operators)
        fitting = selection.shapes(op, shapes, operators, options.get("axis", -1))
        if shapes and not fitting:
            continue
        for work in workloads.described(op, fitting, dtypes, extra, options, device, named):
            workloads.check_size(work, processes=1)
            wanted = wanted_gradients(op, work)
            for wrt in [wanted, named or wanted[:1], ()] if shapes else [wanted]:
                call = op, replace(work.without_targets(), wrt=wrt, spread=None), wrt
                if call not in found:
                    found.append(call)
    return found


def _name(progress: Progress) -> str:
    subject = progress.call.subject
    return f"{subject.operator} {'x'.join(map(str, subject.shape))} {subject.options}".strip()


def _report(show: Callable[[str], None], deadline: float, progress: Progress) -> None:
    kind = "gradient" if progress.call.subject.variant.gradients else "forward"
    left = max(deadline - time.monotonic(), 0)
    show(
        f"Tuning {_name(progress)}, {kind}: {len(progress.trials)} tried, the best so far "
        f"{progress.best:.2f}x the default, {left:.0f} s left"
    )


def _summary(progress: Progress) -> dict[str, Any]:
    subject, result = progress.call.subject, progress.result
    return {
        "operator": subject.operator,
        "shape": subject.shape,
        "options": subject.options,
        "variant": str(subject.variant),
        "measured": len(progress.trials),
        "resumed": progress.resumed,
        "failed": Counter(record.status for record in progress.trials if record.status != "ok"),
        "default_seconds": result and statistics.median(result.default_times),
        "tuned_seconds": result and statistics.median(result.times),
        "speedup": result and result.speedup,
        "used": bool(result and result.won),
        "record": result and result.name,
        "schedule": result and dict(result.settings),
    }


def _print(done: Sequence[Progress], host: str, folder: Path) -> None:
    def row(progress: Progress) -> list[str]:
        s = _summary(progress)
        notes = [f"{s['resumed']} before"] * bool(s["resumed"])
        notes += [f"{count} {status}" for status, count in s["failed"].items()]
        tried = str(s["measured"]) + (f" ({', '.join(notes)})" if notes else "")
        if not progress.result:
            return [_name(progress), s["variant"], tried, "-", "-", "-", "no result in the time"]
        times = [f"{s[key] * 1e3:.4g}" for key in ("default_seconds", "tuned_seconds")]
        used = f"record {s['record']}" if s["used"] else "the default: no sure gain"
        return [_name(progress), s["variant"], tried, *times, f"{s['speedup']:.2f}x", used]

    columns = ("work", "variant", "candidates", "default ms", "tuned ms", "speed-up", "calls use")
    print_table(columns, map(row, done))
    print("The speed-up is the median over pairs of calls, so it may differ from the times' ratio.")
    print(f"Measured on {host}. The logs are in {folder}.")
    results = [progress.result.default_times for progress in done if progress.result]
    if any(statistics.mean(times) > UNSTEADY * statistics.median(times) for times in results):
        print("The times were unsteady. If the host was busy, tune again with a new --log-dir.")
    if folder.absolute() not in (known.absolute() for known in logs.folders()):
        print("To use them, set TVMOPS_TUNING_LOGS to that folder, or build with --log-dir.")
