"""Measures candidates on this machine, in a process that is replaced after any failure."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from tvmops.child import Child, Ended
from tvmops.errors import InvalidArgumentError, UnavailableError
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, can_run
from tvmops.runtime.processor import model_name, runnable_levels
from tvmops.runtime.threads import get_num_threads
from tvmops.tune.trials import Compiled, Host, Trial, Work

# A candidate hangs if it takes longer than all of these together: an allowance for a busy machine,
# a multiple of the time asked for and of the time that preparing took, and many default calls.
SPARE_SECONDS = 3.0
SPARE_FACTOR = 3
DEFAULT_CALLS = 100


def this_host(subject: str, device: str) -> Host:
    if device == "cpu":
        return Host(runnable_levels()[0], {"processor": model_name(), "threads": get_num_threads()})
    if device != "cuda":
        raise InvalidArgumentError(f"{subject}: --device is {device!r}, but must be cpu or cuda.")
    gpu = find_gpu(subject)
    if not can_run(gpu, PORTABLE):
        raise UnavailableError(
            f"{subject}: {gpu.name} is {gpu.target}, but the CUDA kernels need sm_{OLDEST} or "
            "later."
        )
    return Host(gpu.target, {"gpu": gpu.name})


class Measurer:
    """Close it after use. It starts a new process if it is used again."""

    def __init__(self, subject: str, device: str) -> None:
        self.host, self.device = this_host(subject, device), device
        self._worker: Child | None = None
        self._work: Work | None = None
        self._allowance = 0.0

    def measure(
        self, work: Work, compiled: Compiled, seconds: float, cancelled: Callable[[], bool]
    ) -> Trial:
        """Return a candidate's trial, or raise Cancelled. An Error is never its fault."""
        trial = None
        try:
            worker = self._prepared(work, cancelled)
            limit = self._allowance + SPARE_FACTOR * seconds
            try:
                trial = worker.ask(("trial", compiled, seconds), limit, cancelled)
            except Ended as how:
                trial = Trial("crashed", problem=f"its process ended with {how}")
            except TimeoutError:
                trial = Trial("timed out", problem=f"it had not finished after {limit:.1f} seconds")
            return replace(trial, hardware=self.host.hardware)
        finally:
            if trial is None or trial.status != "ok":  # It may have written anywhere.
                self.close()

    def close(self) -> None:
        worker, self._worker, self._work = self._worker, None, None
        if worker:
            worker.close()

    def _prepared(self, work: Work, cancelled: Callable[[], bool]) -> Child:
        try:
            if self._worker is None:
                threads = {"TVMOPS_NUM_THREADS": str(get_num_threads())}
                self._worker = Child("tvmops.tune.worker", threads)
                self._worker.ask(("start", self.device), math.inf, cancelled)
            if work is not self._work:
                start = time.monotonic()
                call = self._worker.ask(("prepare", work), math.inf, cancelled)
                preparing = time.monotonic() - start
                self._allowance = SPARE_SECONDS + SPARE_FACTOR * preparing + DEFAULT_CALLS * call
                self._work = work
        except Ended as how:
            raise UnavailableError(
                f"{work.signature.name}: the process that times the default kernel ended with "
                f"{how}. If memory ran out, try a smaller --shape."
            ) from None
        return self._worker
