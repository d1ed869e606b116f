"""A job's session with one server. It lives in a child process, so the job needs no TVM for it."""

import json
import math
import pickle
from collections.abc import Callable, Collection
from typing import Any

from tvmops.child import Cancelled, Child, Ended
from tvmops.errors import UnavailableError
from tvmops.tune.addresses import Address
from tvmops.tune.trials import Compiled, Trial, Work

SILENT_SECONDS = 10.0  # A server answers twice a second, whatever its candidate does.
SLOWEST_UPLOAD = 100e3  # Bytes a second.


class Lost(Exception):
    """What became of the server, as a clause."""


class Link:
    """Close it after use, which frees the server. Any wait raises Cancelled once `closing`."""

    def __init__(self, closing: Callable[[], bool]) -> None:
        self._closing = closing
        self._relay = Child("tvmops.tune.relay", {})
        self._work: Work | None = None
        self.server: Address | None = None

    def start(self) -> None:
        self._ask(("start",), math.inf)

    def connect(self, tracker: Address, key: str, wanted: Collection[Address]) -> bool:
        """Open a session with one of the wanted servers, if any is free."""
        self.server = self._ask(("reserve", tracker, key, wanted), SILENT_SECONDS)
        if self.server:
            try:
                self._ask(("connect", self.server), SILENT_SECONDS)
            except Lost:
                raise Lost(
                    "cannot be reached from here. If it is on another machine, forward its port"
                ) from None
        return self.server is not None

    def measure(
        self, work: Work, compiled: Compiled, seconds: float, cancelled: Callable[[], bool]
    ) -> Trial | None:
        """Return a candidate's trial, or None if it is cancelled first."""
        answer = self._call("start", None if work is self._work else work, compiled, seconds)
        self._work = work
        while not answer:
            if cancelled():
                self._call("cancel")
                return None
            answer = self._call("wait")
        if "error" in answer:
            raise UnavailableError(answer["error"])
        trial = answer["trial"]
        return Trial(**trial | {name: tuple(trial[name]) for name in ("times", "default_times")})

    def close(self) -> None:
        self._relay.close()

    def _call(self, *request: object) -> dict[str, Any]:
        data = pickle.dumps(request)
        return json.loads(self._ask(("call", data), SILENT_SECONDS + len(data) / SLOWEST_UPLOAD))

    def _ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        if self._closing():
            raise Cancelled
        try:
            answer = self._relay.ask(request, seconds, self._closing)
        except TimeoutError:
            raise Lost(f"was silent for {seconds:.0f} seconds") from None
        except Ended as how:
            raise Lost(f"was lost when the process that spoke to it ended with {how}") from None
        if isinstance(answer, ConnectionError):
            raise Lost("closed its connection")
        return answer
