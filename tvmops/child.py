"""A Python process that answers pickled requests, as its parent holds it and from the inside."""

import contextlib
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from tvmops.errors import Error

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"
TICK_SECONDS = 0.05  # How soon a wait notices that it is no longer wanted.


class Ended(Exception):
    """The process ended before it answered. The text says how, as "SIGSEGV" or "status 1"."""

    def __init__(self, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        super().__init__(names.get(status, f"status {status}"))


class Cancelled(Exception):
    """The answer is no longer wanted."""


class Child:
    """Runs a module's `serve`. Close it after use. If the parent is killed, its input ends."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        # In a process group of its own, Ctrl-C reaches only the parent, and the compilers that
        # the child starts can be ended with it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN.format(module), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **environment},
            start_new_session=True,
        )

    def send(self, request: object) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._ended() from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def ask(self, request: object, seconds: float, cancelled: Callable[[], bool]) -> Any:
        """Return the answer. After TimeoutError or Cancelled it is still due, so close this."""
        self.send(request)
        limit, answers = time.monotonic() + seconds, select.poll()
        assert self._process.stdout
        answers.register(self._process.stdout, select.POLLIN)
        while not answers.poll(1000 * TICK_SECONDS):
            if cancelled():
                raise Cancelled
            if time.monotonic() > limit and not answers.poll(0):
                raise TimeoutError
        return self.receive()

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _ended(self) -> Exception:
        return Ended(self._process.wait())


def answer_requests(answer: Callable[[Any], object]) -> None:
    """Be the child. It ends as soon as its input does, even while `answer` hangs in C code."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    requests: queue.SimpleQueue[object] = queue.SimpleQueue()

    def read() -> None:
        stream = os.fdopen(0, "rb")
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(stream))
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            result = answer(requests.get())
        except Error as error:
            result = error
        try:
            answers.write(pickle.dumps(result))
            answers.flush()
        except BrokenPipeError:
            os._exit(0)
