"""Where a tuning job has its candidates measured: on this machine, or on a tracker's servers."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from tvmops.child import Cancelled
from tvmops.errors import InvalidArgumentError
from tvmops.tune.addresses import tracker_address
from tvmops.tune.fleet import Fleet
from tvmops.tune.measurer import Measurer
from tvmops.tune.trials import Compiled, Host, Trial, Work


class Runner(Protocol):
    host: Host

    def measure(
        self, work: Work, candidates: Iterable[Compiled], seconds: float, deadline: float
    ) -> Iterator[tuple[Compiled, Trial]]:
        """Yield each candidate with its trial as it finishes, timed for about `seconds`.

        At `deadline`, by time.monotonic, this returns without those that are not done. The
        inputs are made again whenever `work` is not the same object as last time.
        """

    def close(self) -> None: ...


class ThisMachine:
    def __init__(self, device: str) -> None:
        self._measurer = Measurer("tune", device)
        self.host = self._measurer.host

    def measure(
        self, work: Work, candidates: Iterable[Compiled], seconds: float, deadline: float
    ) -> Iterator[tuple[Compiled, Trial]]:
        def late() -> bool:
            return time.monotonic() >= deadline

        with contextlib.suppress(Cancelled):
            for compiled in candidates:
                if time.monotonic() + seconds > deadline:
                    return
                yield compiled, self._measurer.measure(work, compiled, seconds, late)

    def close(self) -> None:
        self._measurer.close()


def open_runner(
    tracker: str | None, key: str | None, device: str | None
) -> contextlib.AbstractContextManager[Runner]:
    """With no `device`, this machine measures on its processor, and servers on what they serve."""
    if (tracker is None) != (key is None):
        given, missing = ("--key", "--tracker") if tracker is None else ("--tracker", "--key")
        raise InvalidArgumentError(f"tune: {given} is given without {missing}, but needs it.")
    if tracker is None or key is None:
        return contextlib.closing(ThisMachine(device or "cpu"))
    return contextlib.closing(Fleet(tracker_address("tune", tracker), key, device))
