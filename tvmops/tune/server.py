"""Measures candidates for the jobs that a tracker sends here."""

import contextlib
import json
import pickle
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import NoReturn

from tvmops.errors import Error, InvalidArgumentError
from tvmops.tune import rpc
from tvmops.tune.addresses import Address
from tvmops.tune.measurer import Measurer
from tvmops.tune.trials import Trial, Work
from tvmops.version import VERSION

# No call lasts longer. So a job can tell a slow candidate from a silent server, and a server
# soon sees that its job has gone.
BEAT_SECONDS = 0.5


def check_key(key: str) -> None:
    if not re.fullmatch(r"[\w.-]+", key, re.ASCII):  # TVM splits its greeting at a space.
        raise InvalidArgumentError(
            f"serve: --key is {key!r}, but must be made of letters, digits, '.', '-' and '_'."
        )


class Session:
    """One job's use of this server. Answers are JSON, so that a job runs no code from here."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer, self._thread = measurer, ThreadPoolExecutor(1)
        self._work: Work | None = None
        self._trial: Future[Trial] | None = None
        self._unwanted = threading.Event()

    def answer(self, request: bytes) -> str:
        """Start a candidate in place of any other, go on waiting for it, or cancel it."""
        verb, *arguments = pickle.loads(request)
        if verb != "wait":
            self._cancel()
        if verb == "start":
            work, compiled, seconds = arguments
            self._work = work or self._work
            assert self._work
            self._trial = self._thread.submit(
                self._measurer.measure, self._work, compiled, seconds, self._unwanted.is_set
            )
        if self._trial is None or wait([self._trial], BEAT_SECONDS).not_done:
            return "{}"
        try:
            return json.dumps({"trial": asdict(self._trial.result())})
        except Error as error:
            return json.dumps({"error": str(error)})

    def close(self) -> None:
        self._cancel()
        self._thread.shutdown()
        self._measurer.close()

    def _cancel(self) -> None:
        if self._trial:
            self._unwanted.set()
            wait([self._trial])
            self._unwanted.clear()
        self._trial = None


def run(
    listener: socket.socket,
    tracker: Address,
    key: str,
    measurer: Measurer,
    report: Callable[[str], None],
) -> NoReturn:
    @contextlib.contextmanager
    def session() -> Iterator[Callable[[bytes], str]]:
        with contextlib.closing(Session(measurer)) as opened:
            yield opened.answer

    facts = {"device": measurer.device, "version": VERSION, "started": time.time()}
    rpc.run_server(listener, tracker, key, asdict(measurer.host) | facts, session, report)
