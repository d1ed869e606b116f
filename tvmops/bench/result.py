"""What was measured for one workload, and the ratios that follow from it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from tvmops.bench.agreement import TOLERANCE
from tvmops.bench.contenders import BUILT_IN, COPY, OURS
from tvmops.bench.serve import Absent
from tvmops.frontend.workload import Workload

# What the JSON says of a workload. Its targets are there as `goals`.
_CALL_FIELDS = (
    "shape",
    "dtype",
    "extra",
    "options",
    "others",
    "gradient",
    "wrt",
    "spread",
    "device",
)


@dataclass(frozen=True)
class Goal:
    """One of a workload's targets. `found` is None if the contender that it names did not run.

    It is a speed to reach, or with `at_most`, a time to stay within.
    """

    name: str
    wanted: float
    found: float | None
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.found is None:
            return None
        return self.found <= self.wanted if self.at_most else self.found >= self.wanted

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"met": self.met}


class Timings:
    """The contenders' times for one call, by name. `differences` has the peers that ran."""

    seconds: dict[str, float]
    differences: dict[str, float]
    absent: dict[str, Absent]

    @property
    def dtype(self) -> str:
        raise NotImplementedError

    @property
    def disagreeing(self) -> list[str]:
        limit = TOLERANCE[self.dtype]
        return [name for name, difference in self.differences.items() if difference > limit]

    @property
    def sound(self) -> bool:
        """Tell whether no contender failed or disagreed. A missed target is only reported."""
        return not self.disagreeing and not any(why.failed for why in self.absent.values())

    def speedup_over(self, name: str | None) -> float | None:
        return self.seconds[name] / self.seconds[OURS.name] if name in self.seconds else None

    def time_over(self, name: str) -> float | None:
        return self.seconds[OURS.name] / self.seconds[name] if name in self.seconds else None

    def remarks(self) -> list[str]:
        """Say who was absent, and who disagreed."""
        texts = [f"{name}: {why.reason}" for name, why in self.absent.items()]
        return texts + [
            f"{name} DISAGREES: its results differ from ours by {self.differences[name]:.2g}, "
            f"and {TOLERANCE[self.dtype]:g} is allowed"
            for name in self.disagreeing
        ]

    def agreement_as_json(self) -> dict[str, Any]:
        finite = {n: d if math.isfinite(d) else None for n, d in self.differences.items()}
        absent = {name: why.reason for name, why in self.absent.items()}
        return {"differences": finite, "disagreeing": self.disagreeing, "absent": absent}


@dataclass(frozen=True)
class Result(Timings):
    """`extra_memory` is our peak beyond the inputs and results, as a share of the input's size.

    `operations` are the floating-point ones in the call's products.
    """

    operator: str
    workload: Workload
    seconds: dict[str, float]
    differences: dict[str, float]
    absent: dict[str, Absent]
    row_on_chip: bool = False
    extra_memory: float | None = None
    operations: int = 0

    @property
    def dtype(self) -> str:
        return self.workload.dtype

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.differences if name != BUILT_IN.name)
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return self.speedup_over(self.fastest_peer)

    @property
    def gflops(self) -> float | None:
        return self.operations / self.seconds[OURS.name] / 1e9 or None

    @property
    def over_copy(self) -> float | None:
        return self.time_over(COPY.name)

    @property
    def goals(self) -> list[Goal]:
        work = self.workload
        goals = [Goal(f"{work.target:g}x", work.target, self.speedup)] if work.target else []
        for peer, wanted in work.peer_targets.items():
            goals.append(Goal(f"{wanted:g}x {peer}", wanted, self.speedup_over(peer)))
        for other, limit in work.time_limits.items():
            goals.append(Goal(f"<={limit:g}x {other}", limit, self.time_over(other), at_most=True))
        if work.copy_targets:
            share = work.copy_targets[0 if self.row_on_chip else 1]
            goals.append(Goal(f"{share:.0%} of copy", share, self.speedup_over(COPY.name)))
        return goals

    @property
    def met(self) -> bool | None:
        """Tell whether every target is met, or return None if that is not known."""
        verdicts = {goal.met for goal in self.goals}
        return False if False in verdicts else True if verdicts == {True} else None

    def as_json(self) -> dict[str, Any]:
        return {
            "operator": self.operator,
            **{name: getattr(self.workload, name) for name in _CALL_FIELDS},
            "seconds": self.seconds,
            "fastest_peer": self.fastest_peer,
            "speedup": self.speedup,
            "gflops": self.gflops,
            "over_copy": self.over_copy,
            "extra_memory": self.extra_memory,
            "goals": [goal.as_json() for goal in self.goals],
            "met": self.met,
            **self.agreement_as_json(),
        }


def duration(seconds: float) -> str:
    """Write a time to three digits, in the unit that suits it."""
    seconds = float(f"{seconds:.3g}")
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{f'{seconds / size:#.3g}'.rstrip('.')} {unit}"
