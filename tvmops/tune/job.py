"""Tunes one call within a time limit: propose, compile, measure, log, and confirm the winner."""

import datetime
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvmops.artifacts import logs, lookup
from tvmops.artifacts.records import Record
from tvmops.codegen.compilers import Compilers
from tvmops.codegen.toolchain import TVM_VERSIONS
from tvmops.errors import Error
from tvmops.runtime.tuning import Settings
from tvmops.tune.runners import Runner
from tvmops.tune.search import Search
from tvmops.tune.subjects import TuningTask
from tvmops.tune.trials import Compiled, Trial, Work
from tvmops.version import VERSION

BATCH = 8
TRIAL_SECONDS = 0.1
FINALISTS = 3
FINAL_SHARE = 0.15  # Of the time, for the finalists and then the winner.
FINAL_SECONDS = (3.0, 20.0)
LEAST_GAIN = 1.02
FEWEST_PAIRS = 8
KEPT_PAIRS = 64  # In a record.


@dataclass(frozen=True)
class Progress:
    """A call's new trials, the number in the log before, the best speed-up, and the result."""

    call: TuningTask
    trials: Sequence[Record]
    resumed: int
    best: float
    result: Record | None = None


def beats_noise(record: Record) -> bool:
    """Tell whether the median speed-up is over LEAST_GAIN with 99% confidence, by a sign test."""
    count = len(record.ratios)
    place = math.floor(count / 2 - 1.17 * math.sqrt(count))
    return count >= FEWEST_PAIRS and record.ratios[place] > LEAST_GAIN


class Tuner:
    """The job for one call. Every trial goes to the log as it ends, and none there is repeated."""

    def __init__(
        self,
        call: TuningTask,
        runner: Runner,
        compilers: Compilers,
        folder: Path,
        report: Callable[[Progress], None],
    ) -> None:
        self._call, self._report = call, report
        self._runner, self._compilers = runner, compilers
        self._log = logs.path_in(folder, call.subject.target, call.subject.operator)
        logs.append(self._log, [])  # Fail now if it cannot be written.
        self._measured: list[Record] = []
        self._speedups: dict[Settings, float] = {}
        self._resumed = self._catch_up()
        self._built: dict[Settings, Compiled] = {}

    def _catch_up(self) -> int:
        """Take in the log's trials, which another job may be adding to, and return their number."""
        own = [r for r in logs.read(self._log) if r.subject == self._call.subject and not r.final]
        self._speedups.update({record.settings: record.speedup for record in own})
        return len(own)

    @property
    def has_result(self) -> bool:
        return any(r.final and r.subject == self._call.subject for r in logs.read(self._log))

    def run(self, deadline: float) -> Progress:
        call, (shortest, longest) = self._call, FINAL_SECONDS
        left = deadline - time.monotonic()
        search_ends = deadline - min(max(FINAL_SHARE * left, shortest), longest, left / 2)
        for job, module in self._compilers.modules([call.job(None)], deadline):
            if isinstance(module, Error):
                raise module
            default = Compiled(job.symbol, job.served, module)
            work = Work(
                job.operator._signature, call.sample, call.shapes, call.request.options, default
            )
            search = Search(
                call.space(), max(BATCH, 2 * self._compilers.count), self._speedups, self._in_use()
            )
            while time.monotonic() < search_ends and (batch := search.propose()):
                self._try(work, batch, search_ends)
                self._catch_up()
            return self._progress(self._confirm(work, min(deadline, time.monotonic() + longest)))
        return self._progress()

    def run_prebuilt(self, work: Work, candidates: Sequence[Compiled], deadline: float) -> Progress:
        """Measure and confirm kernels that were compiled elsewhere. This needs no TVM."""
        self._built = {c.variant.tuning.settings: c for c in candidates if c.variant.tuning}
        self._speedups = {s: speedup for s, speedup in self._speedups.items() if s in self._built}
        untried = [c for settings, c in self._built.items() if settings not in self._speedups]
        for compiled, trial in self._runner.measure(work, untried, TRIAL_SECONDS, deadline):
            self._add(self._record(compiled, trial))
        return self._progress(
            self._confirm(work, min(deadline, time.monotonic() + FINAL_SECONDS[1]))
        )

    def _in_use(self) -> list[Settings]:
        """Return the settings that calls use now. A result would overrule them, so they compete."""
        operator, subject = self._call.operator, self._call.subject
        record = lookup.best(
            subject.operator,
            operator._identity,
            subject.target,
            subject.variant,
            subject.extent,
            logs.folders(),
        )
        return [record.settings] if record else []

    def _try(self, work: Work, batch: Sequence[Settings], deadline: float) -> None:
        # Half of the time that is left, so that what gets compiled also gets measured.
        built = self._build(batch, (time.monotonic() + deadline) / 2)
        for compiled, trial in self._runner.measure(work, built, TRIAL_SECONDS, deadline):
            self._add(self._record(compiled, trial))

    def _build(self, batch: Sequence[Settings], deadline: float) -> list[Compiled]:
        jobs = {
            self._call.job(settings): settings for settings in batch if settings not in self._built
        }
        for job, module in self._compilers.modules(list(jobs), deadline):
            if not isinstance(module, Error):
                self._built[jobs[job]] = Compiled(job.symbol, job.served, module)
            elif jobs[job] not in self._speedups:
                failed = Trial("not built", problem=str(module))
                self._add(self._record(Compiled(job.symbol, job.served, b""), failed))
        return [self._built[settings] for settings in batch if settings in self._built]

    def _confirm(self, work: Work, deadline: float) -> Record | None:
        """Time the best few again, and then the best of those: the first of many is partly luck."""
        ranked = sorted(
            (s for s in self._speedups if self._speedups[s]), key=self._speedups.__getitem__
        )
        finalists = self._build(ranked[::-1][:FINALISTS], deadline)

        def timed(candidates: Sequence[Compiled], share: float) -> list[tuple[Compiled, Record]]:
            seconds = share * (deadline - time.monotonic()) / max(len(candidates), 1)
            trials = self._runner.measure(work, candidates, max(seconds, 0), deadline)
            return [(c, self._record(c, trial)) for c, trial in trials if trial.status == "ok"]

        heats = timed(finalists, 0.25) if len(finalists) > 1 else []
        winner = [max(heats, key=lambda pair: pair[1].speedup)[0]] if heats else finalists[:1]
        for _, record in timed(winner, 0.6):
            result = replace(record, final=True, won=beats_noise(record))
            logs.append(self._log, [result])
            return result
        return None

    def _record(self, compiled: Compiled, trial: Trial) -> Record:
        assert compiled.variant.tuning
        step = (
            max(-(-len(trial.times) // KEPT_PAIRS), 1) | 1
        )  # Odd, as the pairs' order alternates.
        times, default_times = (
            tuple(float(f"{t:.4g}") for t in each[::step])
            for each in (trial.times, trial.default_times)
        )
        return Record(
            self._call.subject,
            compiled.variant.tuning.settings,
            trial.status,
            times,
            default_times,
            dict(trial.hardware or self._runner.host.hardware),
            {"tvmops": VERSION, **TVM_VERSIONS},
            datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            problem=trial.problem,
        )

    def _add(self, record: Record) -> None:
        logs.append(self._log, [record])
        self._measured.append(record)
        self._speedups[record.settings] = record.speedup
        self._report(self._progress())

    def _progress(self, result: Record | None = None) -> Progress:
        best = max(self._speedups.values(), default=0.0)
        return Progress(self._call, tuple(self._measured), self._resumed, best, result)
