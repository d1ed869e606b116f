"""A contender's process, as the coordinator holds it.

Each has its own because PyTorch reads its huge-page setting once, and because libraries in one
process would share an allocator and fight over the cores with their thread pools.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import Any

from tvmops.bench.contenders import Contender
from tvmops.errors import Error, UnavailableError

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from tvmops.bench.serve import serve; serve()"


class Worker:
    """Close it after use. If the coordinator is killed, the process ends with its input."""

    def __init__(self, contender: Contender, threads: int) -> None:
        self.contender = contender
        counts = dict.fromkeys(("OMP_NUM_THREADS", "TVM_NUM_THREADS"), str(threads))
        # In a process group of its own, Ctrl-C reaches only the coordinator, and the compilers that
        # the contender starts can be ended with it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **counts, **contender.environment},
            start_new_session=True,
        )
        self.send(contender)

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

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _ended(self) -> UnavailableError:
        return UnavailableError(
            f"bench: the process that times {self.contender.name} ended with status "
            f"{self._process.wait()}. If memory ran out, try a smaller --shape."
        )
