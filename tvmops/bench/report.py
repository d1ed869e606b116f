"""Puts the results into words: two tables whose rows are numbered alike, and notes."""

import itertools
import textwrap
from collections.abc import Sequence

from tvmops.bench.agreement import TOLERANCE
from tvmops.bench.contenders import BUILT_IN, COPY, OURS
from tvmops.bench.result import Result, duration
from tvmops.bench.workloads import describe

Table = tuple[list[str], list[list[str]]]  # The headings, and the rows.

WORK_WIDTH = 26  # So that the summary fits in 100 columns.
_VERDICTS = {True: " met", False: " missed", None: ""}
_LEGENDS = {
    "cpu": """\
Times are medians of whole calls, with their allocation. THP: THP_MEM_ALLOC_ENABLE=1.
speed-up: the fastest peer's time over ours. vs copy: ours over a threaded copy of the input.
extra memory: our peak beyond the inputs and results, as a share of an input of 16 MiB or more.""",
    "cuda": """\
Times are medians of whole calls, between CUDA events, with inputs that are not in the L2 cache.
speed-up: the fastest peer's time over ours. vs copy: ours over a device copy of the input.""",
}


def summary(results: Sequence[Result]) -> Table:
    """Return the ratios and targets, under a line for each operator."""
    on_cpu = results[0].workload.device == "cpu"
    products = any(result.gflops for result in results)
    rows: list[list[str]] = []
    operator = None
    for number, result in enumerate(results, 1):
        if result.operator != operator:
            rows += [[]] * bool(rows) + [["", result.operator]]
            operator = result.operator
        memory = "-" if result.extra_memory is None else f"{result.extra_memory:.0%}"
        rows.append(
            [
                str(number),
                textwrap.fill(describe(result.workload), WORK_WIDTH, subsequent_indent="  "),
                result.fastest_peer or "-",
                *(f"{x:.2f}x" if x else "-" for x in (result.speedup, result.over_copy)),
                *[f"{result.gflops:.3g}" if result.gflops else "-"] * products,
                *[memory] * on_cpu,
                "\n".join(goal.name + _VERDICTS[goal.met] for goal in result.goals) or "-",
            ]
        )
    ratios = ["speed-up", "vs\ncopy", *["GFLOP/s"] * products, *["extra\nmemory"] * on_cpu]
    return ["#", "work", "fastest peer", *ratios, "target"], rows


def times(results: Sequence[Result], names: Sequence[str]) -> Table:
    rows = [
        [str(number), *(duration(r.seconds[n]) if n in r.seconds else "-" for n in names)]
        for number, r in enumerate(results, 1)
    ]
    return ["#", *(name.replace(" ", "\n") for name in names)], rows


def notes(results: Sequence[Result]) -> list[str]:
    """Say who was absent and who disagreed, once for all the workloads where it was so."""
    where: dict[str, list[int]] = {}
    for number, result in enumerate(results, 1):
        for text in _remarks(result):
            where.setdefault(text, []).append(number)
    lines = [
        f"{text}." if len(numbers) == len(results) else f"{text} ({_ranges(numbers)})."
        for text, numbers in where.items()
    ]
    if any(r.differences for r in results) and not any(r.disagreeing for r in results):
        lines.append("The results of every peer that ran agree with ours.")
    return [*lines, _LEGENDS[results[0].workload.device]]


def _remarks(result: Result) -> list[str]:
    texts = [f"{name}: {why.reason}" for name, why in result.absent.items()]
    texts += [
        f"{name} DISAGREES: its results differ from ours by {result.differences[name]:.2g}, "
        f"and {TOLERANCE[result.workload.dtype]:g} is allowed"
        for name in result.disagreeing
    ]
    if ratio := result.time_over(BUILT_IN.name):
        texts.append(f"{result.operator} takes {ratio:.2f}x the built-in's time")
    if {*result.seconds, *result.absent} <= {OURS.name, COPY.name}:
        texts.append("Timed against the copy alone: peers come from @op.peer in the source file")
    return texts


def _ranges(numbers: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"#{run[0]}-{run[-1]}" if run[1:] else f"#{run[0]}" for run in runs)
