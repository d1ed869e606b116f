"""What the training benchmark measured, its targets' verdicts, and both as a table or JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from training_rows import MEGABYTE, OURS, Job

from tvmops.bench.report import agreement
from tvmops.bench.result import Goal, Timings, duration
from tvmops.bench.serve import Absent
from tvmops.cli.output import print_table

_COLUMNS = ("work", "contender", "time", "over ours", "extra memory", "target")
_VERDICTS = {True: "met", False: "MISSED", None: "not measured"}
_LEGEND = """\
time: the median of a loss and its backward pass. THP: THP_MEM_ALLOC_ENABLE=1, which the chunked
peer also has. extra memory: the peak beyond the inputs and gradients, of resident memory on the CPU
(for inputs of 16 MiB or more) and of PyTorch's allocator on a GPU."""


@dataclass(frozen=True)
class Result(Timings):
    """Each mapping is by contender's name, and is filled in as the row is measured."""

    job: Job
    seconds: dict[str, float] = field(default_factory=dict)
    extra_bytes: dict[str, int | None] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    absent: dict[str, Absent] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        return self.job.dtype

    @property
    def goals(self) -> dict[str, Goal]:
        """Return the targets, which are for float32 on the CPU, by the contender concerned."""
        row, goals = self.job.row, {}
        if (self.job.device, self.job.dtype) != ("cpu", "float32"):
            return {}
        if row.memory_limit:
            words = f"at most {_megabytes(row.memory_limit)}"
            goals[OURS.name] = Goal(words, row.memory_limit, self.extra_bytes[OURS.name], True)
        for peer, wanted in row.speedups.items():
            goals[peer.name] = Goal(f"{wanted:g}x its speed", wanted, self.speedup_over(peer.name))
        for peer, limit in row.time_limits.items():
            words = f"within {limit:g}x its time"
            goals[peer.name] = Goal(words, limit, self.time_over(peer.name), True)
        return goals

    def as_json(self) -> dict[str, Any]:
        row, sizes = self.job.row, ("tokens", "features", "classes", "half_ignored", "rounds")
        return {
            "row": row.name,
            **{name: getattr(row, name) for name in sizes},
            "dtype": self.job.dtype,
            "seconds": self.seconds,
            "speedups": {name: self.speedup_over(name) for name in self.differences},
            "extra_bytes": self.extra_bytes,
            "goals": {name: goal.as_json() for name, goal in self.goals.items()},
            **self.agreement_as_json(),
        }


def print_report(results: Sequence[Result]) -> None:
    print_table(_COLUMNS, [line for result in results for line in [*_lines(result), []]])
    for result in results:
        for remark in _remarks(result):
            print(f"{result.job.row.name}, {result.job.dtype}: {remark}.")
    print(*agreement(results), _LEGEND, sep="\n")


def _lines(result: Result) -> list[list[str]]:
    row, goals = result.job.row, result.goals
    shape = "x".join(str(size) for size in (row.tokens, row.features, row.classes) if size)
    return [
        [
            f"{row.name} {shape} {result.job.dtype}" if name == OURS.name else "",
            name,
            duration(seconds),
            "" if name == OURS.name else f"{result.speedup_over(name):.2f}x",
            _megabytes(result.extra_bytes[name]),
            f"{goals[name].name}: {_VERDICTS[goals[name].met]}" if name in goals else "",
        ]
        for name, seconds in result.seconds.items()
    ]


def _remarks(result: Result) -> list[str]:
    remarks = [remark.rstrip(".") for remark in result.remarks()]
    if not result.job.row.rounds:
        remarks.append("each time is that of one step, the first of its size")
    return remarks


def _megabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / MEGABYTE:.0f} MB"
