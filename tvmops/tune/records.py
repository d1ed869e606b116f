"""One line of a tuning log: what was measured, on what, and how it went."""

import hashlib
import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.manifest import read_variant
from tvmops.runtime.place import Shape
from tvmops.runtime.tuning import Extent, Settings, Tuning
from tvmops.runtime.variant import Variant
from tvmops.schedules import knobs
from tvmops.tune.trials import Status

FORMAT = 1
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
        subject, variant = self.subject, asdict(self.subject.variant)
        del variant["tuning"], variant["outline"]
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
                "variant": variant,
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
    try:
        if _typed(data["format"], int) > FORMAT:
            raise ValueError(f"it has format {data['format']}, which needs a later tvmops")
        return _record(data, data["workload"])
    except KeyError as error:
        raise ValueError(f"{error} is missing") from None
    except (TypeError, AttributeError, OverflowError):
        raise ValueError("a field has the wrong form") from None


def _record(data: Any, work: Any) -> Record:
    classes, (fewest, most) = work["classes"], map(_size, work["row_range"])
    variant = read_variant({**work["variant"], "tuning": None, "outline": None})
    subject = Subject(
        operator=_typed(data["operator"], str),
        declaration=_typed(data["declaration"], str),
        target=_typed(data["target"], str),
        variant=variant,
        shape=tuple(map(_size, work["shape"])),
        options=_typed(work["options"], str),
        extent=Extent(
            _size(work["rows"]), classes and _size(classes), _typed(work["strided"], bool)
        ),
        row_range=(fewest, most),
    )
    if not fewest <= subject.extent.rows <= most:
        raise ValueError("its rows are outside its row_range")
    hash(subject)  # A list in place of a name fails here, not at some later use.
    space = knobs.CUDA if subject.target.startswith(PORTABLE) else knobs.CPU
    if problem := knobs.problem(space, data["schedule"]):
        raise ValueError(problem)
    if data["status"] not in get_args(Status) or data["kind"] not in ("trial", "winner", "no gain"):
        raise ValueError("its kind or status is unknown")
    times, default_times = (tuple(data[key]) for key in ("times", "default_times"))
    timed = all(type(t) in (int, float) and 0 < t < math.inf for t in times + default_times)
    paired = len(times) == len(default_times) and bool(times) == (data["status"] == "ok")
    if not (timed and paired and (times or data["kind"] == "trial")):
        raise ValueError("its times are not pairs of positive numbers")
    return Record(
        subject,
        tuple(sorted(data["schedule"].items())),
        data["status"],
        times,
        default_times,
        _typed(data["hardware"], dict),
        _typed(data["versions"], dict),
        _typed(data["date"], str),
        final=data["kind"] != "trial",
        won=data["kind"] == "winner",
        problem=_typed(data["problem"], str),
    )


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _size(value: Any) -> int:
    if not 0 <= _typed(value, int) < 2**63:
        raise TypeError
    return value
