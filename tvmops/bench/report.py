"""Puts the results into words: two tables whose rows are numbered alike, and notes."""

import itertools
import textwrap
from collections.abc import Sequence

from tvmops.bench.contenders import BUILT_IN, COPY, OURS
from tvmops.bench.result import Result, Timings, duration
from tvmops.bench.workloads import describe

Table = tuple[list[str], list[list[str]]]  # The headings, and the rows.

WORK_WIDTH = 26  # So that the summary fits in 100 columns.
_METHODS = {
    "cpu": "Times are medians of whole calls, with their allocation.",
    "cuda": "Times are medians of whole calls, between CUDA events, with inputs that are not in the"
    " L2 cache.",
}
_MEMORY = "our peak beyond the inputs and results, as a share of an input of 16 MiB or more"


def summary(results: Sequence[Result]) -> Table:
    """Return the ratios and targets, under a line for each operator."""
    rows: list[list[str]] = []
    operator = None
    for number, result in enumerate(results, 1):
        if result.operator != operator:
            rows += [[]] * bool(rows) + [["", result.operator]]
            operator = result.operator
        memory = "-" if result.extra_memory is None else f"{result.extra_memory:.0%}"
        judged = [goal for goal in result.goals if goal.met is not None]
        rows.append(
            [
                str(number),
                textwrap.fill(describe(result.workload), WORK_WIDTH, subsequent_indent="  "),
                result.fastest_peer or "-",
                *(f"{x:.2f}x" if x else "-" for x in (result.speedup, result.over_copy)),
                f"{result.gflops:.3g}" if result.gflops else "-",
                memory,
                "\n".join(f"{g.name} {'met' if g.met else 'missed'}" for g in judged) or "-",
            ]
        )
    ratios = ["speed-up", "vs\ncopy", "GFLOP/s", "extra\nmemory"]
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
    return [*lines, *agreement(results), *_legend(results)]


def agreement(results: Sequence[Timings]) -> list[str]:
    agreed = any(r.differences for r in results) and not any(r.disagreeing for r in results)
    return ["The results of every peer that ran agree with ours."] * agreed


def _legend(results: Sequence[Result]) -> list[str]:
    """Explain only what the tables show."""
    device = results[0].workload.device
    huge_pages = any(name.endswith("THP") for result in results for name in result.seconds)
    copy = "device" if device == "cuda" else "threaded"
    return [
        _METHODS[device] + " THP: THP_MEM_ALLOC_ENABLE=1." * huge_pages,
        "speed-up: the fastest peer's time over ours. " * any(r.speedup for r in results)
        + f"vs copy: ours over a {copy} copy of the input.",
        *[f"extra memory: {_MEMORY}."] * any(r.extra_memory is not None for r in results),
    ]


def _remarks(result: Result) -> list[str]:
    texts = result.remarks()
    if ratio := result.time_over(BUILT_IN.name):
        texts.append(f"{result.operator} takes {ratio:.2f}x the built-in's time")
    if {*result.seconds, *result.absent} <= {OURS.name, COPY.name}:
        texts.append("Timed against the copy alone: peers come from @op.peer in the source file")
    return texts


def _ranges(numbers: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"#{run[0]}-{run[-1]}" if run[1:] else f"#{run[0]}" for run in runs)
