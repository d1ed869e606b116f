"""The processes that tvmops starts, and that end with it: Python helpers, and compilers."""

import contextlib
import fcntl
import importlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NoReturn

from tvmops.errors import Error

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from tvmops.child import main; main({!r}, {})"
TICK_SECONDS = 0.05  # How soon a wait notices that it is no longer wanted.

_is_child = False  # What a child starts stays in its process group, which is ended as a whole.
_to_parent = -1


class Ended(Exception):
    """The process ended before it answered. The text says how, as "SIGSEGV" or "status 1"."""

    def __init__(self, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        super().__init__(names.get(status, f"status {status}"))


class Cancelled(Exception):
    """The answer is no longer wanted."""


class Child:
    """Runs a module's `serve`. Close it after use. If the parent is killed, it ends by itself."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        # In a process group of its own, Ctrl-C reaches only the parent, and the compilers that
        # the child starts can be ended with it.
        # Answers have a pipe of their own, since even Python's start-up may print.
        ours, theirs = os.pipe()
        self._answers = os.fdopen(ours, "rb")
        with os.fdopen(theirs, "wb"), _above_standard_streams(theirs) as descriptor:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN.format(module, descriptor), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env={**os.environ, **environment},
                start_new_session=not _is_child,
            )

    def send(self, request: object) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def wait(self, seconds: float, cancelled: Callable[[], bool] = lambda: False) -> None:
        """Return once the answer has come. After TimeoutError or Cancelled it is still due."""
        limit, answers = time.monotonic() + seconds, select.poll()
        answers.register(self._answers, select.POLLIN)
        while not answers.poll(1000 * TICK_SECONDS):
            if cancelled():
                raise Cancelled
            if time.monotonic() > limit and not answers.poll(0):
                raise TimeoutError

    def receive(self) -> Any:
        try:
            answer = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise self._ended() from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def ask(self, request: object, seconds: float, cancelled: Callable[[], bool]) -> Any:
        self.send(request)
        self.wait(seconds, cancelled)
        return self.receive()

    def kill(self) -> None:
        """End it and all that it has started. Another thread may be waiting for its answer."""
        _end_group(self._process.pid)
        self._process.kill()

    def close(self) -> None:
        with (
            contextlib.suppress(BrokenPipeError),
            self._answers,
            self._process,
        ):  # This closes the pipes.
            self.kill()

    def _ended(self) -> Exception:
        return Ended(self._process.wait())


@contextlib.contextmanager
def _above_standard_streams(descriptor: int) -> Iterator[int]:
    """In a daemon that has closed those, a new pipe takes their numbers."""
    with os.fdopen(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3), "wb") as copy:
        yield copy.fileno()


def run_tool(command: Sequence[str], text: str = "") -> subprocess.CompletedProcess[str]:
    """Run a compiler with `text` as its input. An interrupt also ends the passes that it starts."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        process_group=None if _is_child else 0,
    ) as tool:
        try:
            printed = tool.communicate(text)
        except BaseException:
            _end_group(tool.pid)
            raise
    return subprocess.CompletedProcess(command, tool.returncode, *printed)


def _end_group(leader: int) -> None:
    """Use the signal at which gcc removes its temporary files."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)


def main(module: str, answers: int) -> None:
    """Be the child. It ends as soon as its parent does, even while it hangs in C code."""
    global _is_child, _to_parent
    _is_child, _to_parent = True, answers
    with contextlib.suppress(OSError):
        os.dup2(2, 1)  # What a library prints must not get into a command's report.

    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)
        hang_up.poll()
        _end()

    threading.Thread(target=watch, daemon=True).start()
    importlib.import_module(module).serve()


def answer_requests(answer: Callable[[Any], object]) -> NoReturn:
    """Send the parent what `answer` returns for each of its requests, or the Error it raises."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(_to_parent, "wb")
    while True:
        try:
            result = answer(_next(requests))
        except Error as error:
            result = error
        try:
            pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
        except BrokenPipeError:
            _end()
        del result  # It may be large, and the next request may measure memory.


def _next(requests: BinaryIO) -> object:
    try:
        return pickle.load(requests)
    except (EOFError, pickle.UnpicklingError):
        _end()


def _end() -> NoReturn:
    _end_group(os.getpid())
    os._exit(0)
