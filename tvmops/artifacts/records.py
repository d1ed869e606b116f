"""One line of a tuning log: what was measured, on what, and how it went."""

import datetime
import hashlib
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from tvmops.runtime.backend import Shape
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.coherence import check_types, require
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.fields import field, read
from tvmops.runtime.tuning import Extent, Settings, Tuning
from tvmops.runtime.variant import Variant
from tvmops.schedules import knobs

Status = Literal["ok", "wrong", "crashed", "timed out", "not built"]

FORMAT = 1
# A record's name hashes its fields, so one more of them would rename every record.
_VARIANT_FIELDS = ("types", "given", "gradients", "choices", "pattern", "wide_upstream")
_SECONDS = (1e-12, 1e12)  # Beyond these, a ratio of two times may overflow.
ROW_FACTOR = 2  # A record serves from this many times fewer rows than it measured, to as many more.


@dataclass(frozen=True)
class Subject:
    """The call that a job tunes. Its trials are those whose subject is equal."""

    operator: str
    declaration: str
    target: str
    variant: Variant
    shape: Shape
    options: str
    extent: Extent
    row_range: tuple[int, int]

    def tuning(self, settings: Settings, record: str = "") -> Tuning:
        extent = self.extent
        return Tuning(self.target, self.row_range, extent.classes, extent.strided, settings, record)


def row_range(rows: int) -> tuple[int, int]:
    return -(-rows // ROW_FACTOR), rows * ROW_FACTOR


@dataclass(frozen=True)
class Record:
    """A candidate's trial, or with `final`, a job's result: its winner, timed again.

    Only results are used, and only those that `won`. Each time has a default's time beside it.
    """

    subject: Subject
    settings: Settings
    status: Status
    times: tuple[float, ...]
    default_times: tuple[float, ...]
    hardware: Mapping[str, str | int]
    versions: Mapping[str, str]
    date: str
    final: bool = False
    won: bool = False
    problem: str = ""

    @cached_property
    def ratios(self) -> list[float]:
        """The speed-up in each pair of times, from the least."""
        return sorted(d / t for t, d in zip(self.times, self.default_times, strict=True))

    @property
    def speedup(self) -> float:
        return statistics.median(self.ratios) if self.ratios else 0.0

    @cached_property
    def name(self) -> str:
        """What `tvmops show` and a manifest call this record."""
        return hashlib.sha256(json.dumps(self._content(), sort_keys=True).encode()).hexdigest()[:12]

    @property
    def tuning(self) -> Tuning:
        return self.subject.tuning(self.settings, self.name)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "record": self.name, **self._content()})

    def _content(self) -> dict[str, Any]:
        subject, variant = self.subject, self.subject.variant
        return {
            "kind": ("winner" if self.won else "no gain") if self.final else "trial",
            "operator": subject.operator,
            "declaration": subject.declaration,
            "target": subject.target,
            "workload": {
                "shape": subject.shape,
                "options": subject.options,
                **asdict(subject.extent),
                "row_range": subject.row_range,
                "variant": {name: getattr(variant, name) for name in _VARIANT_FIELDS},
            },
            "schedule": dict(self.settings),
            "status": self.status,
            "problem": self.problem,
            "times": self.times,
            "default_times": self.default_times,
            "hardware": self.hardware,
            "versions": self.versions,
            "date": self.date,
        }


def parse(line: str) -> Record:
    """Return the record on a line, or raise ValueError with what is wrong. It is only data."""
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    version = field(data, "format", int)
    require(version <= FORMAT, f"it has format {version}, which needs a later tvmops")
    require(version >= 1, f"there is no format {version}")
    subject = _subject(data, field(data, "workload", Any))
    schedule = field(data, "schedule", dict[str, Any])
    space = knobs.CUDA if subject.target.startswith(PORTABLE) else knobs.CPU
    if problem := knobs.problem(space, schedule):
        raise ValueError(problem)
    kind = field(data, "kind", Literal["trial", "winner", "no gain"])
    status = field(data, "status", Status)
    times, default_times = (field(data, k, tuple[float, ...]) for k in ("times", "default_times"))
    timed = all(_SECONDS[0] < time < _SECONDS[1] for time in times + default_times)
    paired = len(times) == len(default_times) and bool(times) == (status == "ok")
    require(
        timed and paired and (times or kind == "trial"),
        "its times are not pairs of positive numbers",
    )
    return Record(
        subject,
        tuple(sorted(schedule.items())),
        status,
        times,
        default_times,
        field(data, "hardware", dict[str, str | int]),
        field(data, "versions", dict[str, str]),
        _in_utc(field(data, "date", str)),
        final=kind != "trial",
        won=kind == "winner",
        problem=field(data, "problem", str),
    )


def _subject(data: Any, work: Any) -> Subject:
    variant = replace(
        field(work, "variant", Variant), tuning=None, parameters=(), spec=CallSpec(())
    )
    check_types(variant)
    names = [field(data, key, str) for key in ("operator", "declaration", "target")]
    require(all(names), "its operator, declaration or target is empty")
    shape, extent = field(work, "shape", Shape), read(Extent, work, "'workload'")
    fewest, most = field(work, "row_range", tuple[int, int])
    sizes = (*shape, extent.classes or 0, fewest, most)
    require(all(0 <= size < 2**63 for size in sizes), "a size is negative or too large")
    require(fewest <= extent.rows <= most, "its rows are outside its row_range")
    options = field(work, "options", str)
    return Subject(names[0], names[1], names[2], variant, shape, options, extent, (fewest, most))


def _in_utc(date: str) -> str:
    """Dates are compared as text, to find the latest result."""
    try:
        time = datetime.datetime.fromisoformat(date)
        return time.astimezone(datetime.UTC).isoformat() if time.tzinfo else date
    except (ValueError, OverflowError):
        raise ValueError(f"its date is {date!r}, but must be as in 2026-12-25T16:45:47Z") from None
