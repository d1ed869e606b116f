"""`tvmops bench`: times operators beside their peers."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tvmops.bench import contenders, measure, report, workloads
from tvmops.bench.card import find_card
from tvmops.bench.plot import check_plot, draw
from tvmops.bench.task import Task
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table, progress
from tvmops.frontend.workload import Workload
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.operator import Operator
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.threads import get_num_threads

PlotFile = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
]
AlsoForward = Annotated[
    bool, typer.Option("--also-forward", help="Time each call without its gradients as well.")
]


def bench(
    names: selection.Names = None,
    bundle: selection.BundleFolder = None,
    device: selection.Device = "cpu",
    shapes: selection.Shapes = None,
    dtypes: selection.Types = None,
    sets: selection.Sets = None,
    withs: selection.Withs = None,
    wrts: selection.Wrts = None,
    also_forward: AlsoForward = False,
    plot: PlotFile = None,
    as_json: selection.AsJson = False,
) -> None:
    """Time operators against PyTorch and the other installed peers, and check that they agree."""
    selection.check_device(device)
    if plot:
        check_plot(plot)
    threads, level = get_num_threads(), runnable_levels()[0]
    operators = [(op, declared or op) for op, declared in selection.operators(names, bundle)]
    gpu, gpu_bytes = find_card(operators[0][0].__name__) if device == "cuda" else (None, None)
    chosen = _work(operators, shapes, selection.dtypes(dtypes), sets, withs, wrts, gpu)
    tasks = [
        Task(declared, work, threads, bundle, gpu.shared_limit if gpu else 0)
        for declared, work in chosen
    ]
    if also_forward:
        tasks = _with_forward(tasks)
    for task in tasks:
        workloads.check_size(task.workload, len(contenders.lineup(task)), gpu_bytes)

    lineup = contenders.lineup(*tasks)
    with (
        measure.started(lineup, threads) as workers,
        progress("Timing rounds", len(tasks) * measure.ROUNDS) as advance,
    ):
        results = [measure.measure(workers, task, advance) for task in tasks]

    machine = gpu.name if gpu else f"{level}, {threads} thread{'s' if threads > 1 else ''}"
    if as_json:
        rows = [result.as_json() for result in results]
        print_json(
            {"processor": level, "threads": threads, "gpu": gpu and gpu.name, "results": rows}
        )
    else:
        print(f"Timed on {machine}\n")
        for table in (report.summary(results), report.times(results, [c.name for c in lineup])):
            print_table(*table)
            print()
        print(*report.notes(results), sep="\n")
    if plot:
        draw(results, machine, plot)
    if not all(result.sound for result in results):
        raise typer.Exit(1)


def _with_forward(tasks: Sequence[Task]) -> list[Task]:
    """Follow each task that has gradients by its plain call, unless that is timed already."""
    found = []
    for task in tasks:
        work = replace(task.workload.without_targets(), gradient=False, wrt=())
        known = (t.workload.without_targets() for t in tasks if t.operator is task.operator)
        found += [task, replace(task, workload=work)] if task.wrt and work not in known else [task]
    return found


def _work(
    operators: Sequence[tuple[Operator[...], Any]],
    shapes: Sequence[str] | None,
    dtypes: Sequence[str],
    sets: Sequence[str] | None,
    withs: Sequence[str] | None,
    wrts: Sequence[str] | None,
    gpu: Gpu | None,
) -> list[tuple[Operator[...], Workload]]:
    """Return what to time. An operator with nothing is named and left out, unless all are so."""
    work, reasons = [], []
    among = [operator for operator, _ in operators]
    for operator, declared in operators:
        options = selection.settings(operator, sets, among)
        extra = selection.extra_inputs(operator, withs, among)
        wrt = selection.gradients(operator, wrts, among)
        fitting = selection.shapes(operator, shapes, among, options.get("axis", -1))
        if shapes and not fitting:
            reasons.append(f"{operator.__name__}: no --shape fits it.")
            continue
        try:
            work += [
                (declared, chosen)
                for chosen in workloads.choose(
                    operator, declared, fitting, dtypes, extra, options, gpu, wrt
                )
            ]
        except workloads.NothingToTimeError as error:
            reasons.append(str(error))
    if not work:
        raise workloads.NothingToTimeError("\n".join(reasons))
    for reason in reasons:
        print(f"Left out {reason}", file=sys.stderr)
    return work
