"""Runs inside a contender's process: makes its call ready, and times it on request."""

import gc
import importlib.util
import os
import pickle
import pkgutil
import signal
import statistics
import time
from dataclasses import dataclass

import numpy as np

from tvmops.bench.contenders import COPY, OURS, Contender
from tvmops.bench.memory import extra_share
from tvmops.bench.task import Call, Task
from tvmops.errors import Error, UnsupportedError

MEMORY = "memory"


@dataclass(frozen=True)
class Absent:
    """Why a contender has no time for a workload."""

    reason: str
    failed: bool = False


def serve() -> None:
    """Answer a `Task` with its results, seconds with a time, and `MEMORY` with a share."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly if the coordinator is gone.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    requests = os.fdopen(0, "rb")
    contender, call = pickle.load(requests), None
    while requests.peek(1):
        request = pickle.load(requests)
        answer: object
        if isinstance(request, Task):
            call = None  # The last workload's arrays go before the next one's come.
            call, answer = _prepare(contender, request)
        elif request == MEMORY:
            assert call
            answer = extra_share(call)
        else:
            assert call
            answer = call.timer(request) if call.timer else median_seconds(call, request)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer


def _prepare(
    contender: Contender, task: Task
) -> tuple[Call | None, list[np.ndarray] | Absent | Error]:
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
        summary = str(error).strip().partition("\n")[0]
        return None, Absent(f"failed: {type(error).__name__}: {summary}", failed=True)


def median_seconds(call: Call, duration: float) -> float:
    """Make a warm call, then timed ones for `duration`. Each includes freeing its results."""
    run, clock = call.run, time.perf_counter
    times: list[float] = []
    gc.disable()
    run()
    deadline = clock() + duration
    while not times or clock() < deadline:
        start = clock()
        run()
        times.append(clock() - start)
    gc.enable()
    return statistics.median(times)
