"""`tvmops bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tvmops.bench import contenders, measure, workloads
from tvmops.bench.agreement import TOLERANCE
from tvmops.bench.card import find_card
from tvmops.bench.plot import check_plot, draw
from tvmops.bench.result import Result, duration
from tvmops.bench.task import Task
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table, progress
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.threads import get_num_threads

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="512x50257",
        help="The first input's shape. May be repeated. The default is the operator's workloads.",
    ),
]
PlotFile = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
]

LEGENDS = {
    "cpu": """\
Times are medians of whole calls, with their allocation. THP: THP_MEM_ALLOC_ENABLE=1.
speed-up: the fastest peer's time over ours. vs copy: ours over a threaded copy of the input.""",
    "cuda": """\
Times are medians of whole calls, between CUDA events, with inputs that are not in the L2 cache.
speed-up: the fastest peer's time over ours. vs copy: ours over a device copy of the input.""",
}
_VERDICTS = {True: " met", False: " missed", None: ""}


def bench(
    names: selection.Names = None,
    bundle: selection.BundleFolder = None,
    device: selection.Device = "cpu",
    shapes: Shapes = None,
    dtypes: selection.Types = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    plot: PlotFile = None,
    as_json: selection.AsJson = False,
) -> None:
    """Time operators against PyTorch and the other installed peers, and check that they agree."""
    selection.check_device(device)
    if plot:
        check_plot(plot)
    threads, level = get_num_threads(), runnable_levels()[0]
    operators = selection.operators(names, bundle)
    gpu, gpu_bytes = find_card(operators[0][0].__name__) if device == "cuda" else (None, None)
    tasks = [
        Task(declared, work, threads, bundle, gpu.shared_limit if gpu else 0)
        for operator, declared in operators
        for work in workloads.choose(
            operator,
            declared,
            [selection.shape(declared, text) for text in shapes or ()],
            selection.dtypes(dtypes),
            selection.extra_inputs(declared, withs),
            selection.settings(declared, sets),
            gpu,
        )
    ]
    lineup = contenders.lineup(device, bundled=bundle is not None)
    columns = [contender.name for contender in lineup]
    for task in tasks:
        workloads.check_size(task.workload, len(columns), gpu_bytes)

    results: dict[str, list[Result]] = {}
    with (
        measure.started(lineup, threads) as workers,
        progress("Timing rounds", len(tasks) * measure.ROUNDS) as advance,
    ):
        for task in tasks:
            result = measure.measure(workers, task, advance)
            results.setdefault(task.operator.__name__, []).append(result)

    machine = gpu.name if gpu else f"{level}, {threads} thread{'s' if threads > 1 else ''}"
    if as_json:
        rows = [{"operator": name} | r.as_json() for name, group in results.items() for r in group]
        print_json(
            {"processor": level, "threads": threads, "gpu": gpu and gpu.name, "results": rows}
        )
    else:
        for name, group in results.items():
            print(f"{name} on {machine}\n")
            _print_tables(group, columns)
            _print_notes(group)
        print(LEGENDS[device])
    if plot:
        draw(results, machine, plot)
    if not all(result.sound for group in results.values() for result in group):
        raise typer.Exit(1)


def _print_tables(results: Sequence[Result], names: Sequence[str]) -> None:
    summaries, times = [], []
    for number, result in enumerate(results, 1):
        work = result.workload
        summaries.append(
            [
                str(number),
                workloads.describe(work),
                result.fastest_peer or "-",
                *(
                    f"{ratio:.2f}x" if ratio else "-"
                    for ratio in (result.speedup, result.over_copy)
                ),
                "\n".join(goal.name + _VERDICTS[goal.met] for goal in result.goals) or "-",
            ]
        )
        cells = {name: duration(seconds) for name, seconds in result.seconds.items()}
        times.append([str(number), *(cells.get(name, "-") for name in names)])
    print_table(["#", "work", "fastest peer", "speed-up", "vs copy", "target"], summaries)
    print()
    print_table(["#", *(name.replace(" ", "\n") for name in names)], times)
    print()


def _print_notes(results: Sequence[Result]) -> None:
    """Say who was absent and who disagreed, once for all the workloads where it was so."""
    notes: dict[str, list[str]] = {}
    for number, result in enumerate(results, 1):
        texts = [f"{name}: {why.reason}" for name, why in result.absent.items()]
        texts += [
            f"{name} DISAGREES: its results differ from ours by {result.differences[name]:.2g}, "
            f"and {TOLERANCE[result.workload.dtype]:g} is allowed"
            for name in result.disagreeing
        ]
        for text in texts:
            notes.setdefault(text, []).append(f"#{number}")
    for text, numbers in notes.items():
        print(f"{text}." if len(numbers) == len(results) else f"{text} ({', '.join(numbers)}).")
    if any(r.differences for r in results) and not any(r.disagreeing for r in results):
        print("The results of every peer that ran agree with ours.")
