"""Runs inside the process that a `Measurer` starts, and which a candidate may well destroy."""

import resource
from typing import Any

from tvmops.child import answer_requests
from tvmops.errors import Error, UnavailableError
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.cuda.gpu import Gpu, GpuError
from tvmops.tune.comparison import Comparison
from tvmops.tune.trials import Compiled, Trial, Work


class _Worker:
    _gpu: Gpu | None = None
    _comparison: Comparison | None = None

    def start(self, device: str) -> None:
        self._gpu = find_gpu("tune") if device == "cuda" else None

    def prepare(self, work: Work) -> float:
        """Return the time of the default kernel's call."""
        self._comparison = None  # The last work's arrays go before the next one's come.
        try:
            self._comparison = Comparison(work, self._gpu)
            return self._comparison.call_seconds
        except MemoryError:
            problem = "there is not enough memory. Try a smaller --shape"
        except GpuError as error:
            problem = str(error)
        raise UnavailableError(
            f"{work.signature.name}: the default kernel cannot be timed: {problem}."
        )

    def trial(self, compiled: Compiled, seconds: float) -> Trial:
        assert self._comparison
        try:
            return self._comparison.trial(compiled, seconds)
        except (Error, GpuError, MemoryError) as error:
            return Trial("crashed", problem=str(error).rstrip(".") or "it ran out of memory")


def serve() -> None:
    """Answer requests, each the name of a method of `_Worker` and its arguments."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer, not a bug to keep.
    worker = _Worker()

    def answer(request: tuple[Any, ...]) -> object:
        return getattr(worker, request[0])(*request[1:])

    answer_requests(answer)
