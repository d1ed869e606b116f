"""What was measured for one workload, and the ratios that follow from it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from tvmops.bench.agreement import TOLERANCE
from tvmops.bench.contenders import COPY, OURS
from tvmops.bench.serve import Absent
from tvmops.compiler.declaration import Workload


@dataclass(frozen=True)
class Result:
    """Each mapping is by contender's name. `differences` has the peers that ran."""

    workload: Workload
    seconds: dict[str, float]
    differences: dict[str, float]
    absent: dict[str, Absent]

    @property
    def disagreeing(self) -> list[str]:
        limit = TOLERANCE[self.workload.dtype]
        return [name for name, difference in self.differences.items() if difference > limit]

    @property
    def sound(self) -> bool:
        """Tell whether no contender failed or disagreed. A missed target is only reported."""
        return not self.disagreeing and not any(why.failed for why in self.absent.values())

    @property
    def fastest_peer(self) -> str | None:
        return min(self.differences, key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS.name] if peer else None

    @property
    def over_copy(self) -> float | None:
        copy = self.seconds.get(COPY.name)
        return self.seconds[OURS.name] / copy if copy else None

    @property
    def met(self) -> bool | None:
        target, speedup = self.workload.target, self.speedup
        return speedup >= target if speedup and target else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self.workload) | {
            "seconds": self.seconds,
            "fastest_peer": self.fastest_peer,
            "speedup": self.speedup,
            "over_copy": self.over_copy,
            "met": self.met,
            "differences": {
                n: d if math.isfinite(d) else None for n, d in self.differences.items()
            },
            "disagreeing": self.disagreeing,
            "absent": {name: why.reason for name, why in self.absent.items()},
        }


def duration(seconds: float) -> str:
    """Write a time to three digits, in the unit that suits it."""
    seconds = float(f"{seconds:.3g}")
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{f'{seconds / size:#.3g}'.rstrip('.')} {unit}"
