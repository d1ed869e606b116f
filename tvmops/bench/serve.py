"""Runs inside a contender's process: makes its call ready, and times it on request."""

import importlib.util
import pkgutil
from dataclasses import dataclass

import numpy as np

from tvmops.bench.contenders import COPY, OURS, Contender
from tvmops.bench.memory import extra_share, settle_malloc
from tvmops.bench.task import Task, TimedCall
from tvmops.child import answer_requests
from tvmops.errors import Error, UnsupportedError
from tvmops.timing import median_seconds

MEMORY = "memory"


@dataclass(frozen=True)
class Absent:
    """Why a contender has no time for a workload."""

    reason: str
    failed: bool = False


def serve() -> None:
    """Answer a contender's task with results, seconds with a time, and `MEMORY` with a share."""
    call: TimedCall | None = None
    settle_malloc()

    def answer(request: tuple[Contender, Task] | float | str) -> object:
        nonlocal call
        if isinstance(request, tuple):
            call = None  # The last workload's arrays go before the next one's come.
            call, results = _prepare(*request)
            return results
        assert call
        if isinstance(request, str):
            return extra_share(call)
        return call.timer(request) if call.timer else median_seconds(call.run, request)

    answer_requests(answer)


def _prepare(
    contender: Contender, task: Task
) -> tuple[TimedCall | None, list[np.ndarray] | Absent | Error]:
    if contender.needs and not importlib.util.find_spec(contender.needs):
        return None, Absent("not installed")
    try:
        call = pkgutil.resolve_name(f"tvmops.bench.{contender.prepare}")(task)
        results = [] if contender.name == COPY.name else [call.to_numpy(x) for x in call.run()]
        if call.timer:  # A turn ends by handing the device's spare memory to the next contender.
            call.timer(0)
        return call, results
    except Exception as error:  # A peer may raise anything, and the others can still be timed.
        if contender.name == OURS.name and isinstance(error, Error):
            return None, error
        if isinstance(error, UnsupportedError):
            return None, Absent(f"declined: {error}")
        return None, failure(error)


def failure(error: Exception) -> Absent:
    summary = str(error).strip().partition("\n")[0]
    return Absent(f"failed: {type(error).__name__}: {summary}", failed=True)
