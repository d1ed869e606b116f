"""Compiles kernels to object files, here or in helper processes.

A helper hides PyTorch and ml_dtypes from TVM, which then starts in a third of the time. It also
keeps TVM's 200 MB out of a process that only calls operators, and a crash out of a tuning job.
"""

import contextlib
import math
import os
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Self

from tvmops.child import Child, Ended, answer_requests
from tvmops.codegen import nvcc
from tvmops.codegen.jobs import Job, link
from tvmops.codegen.toolchain import check_c_compiler, check_tvm, import_tvm
from tvmops.errors import Error, UnavailableError
from tvmops.runtime.cuda.gpu import EMULATED
from tvmops.runtime.threads import usable_cores

JOBS_PER_HELPER = 4  # Fewer do not repay a helper's start.
MOST_HELPERS = 16


def check_tools(jobs: Sequence[Job]) -> None:
    subject = jobs[0].name
    check_tvm(subject)
    check_c_compiler(subject)
    if any(job.is_cuda and job.level != EMULATED for job in jobs):
        nvcc.check(subject)


def compile_all(
    jobs: Sequence[Job], folder: Path, done: Callable[[Job], None] = lambda job: None
) -> None:
    """Write each job's object file into `folder`, and call `done` after each."""
    check_tools(jobs)
    count = max(len(jobs) // JOBS_PER_HELPER, 1)
    alone = min(count, usable_cores()) == 1
    if alone and "tvm" in sys.modules:
        for job in jobs:
            _compile(job, folder)
            done(job)
        return
    if alone:  # With no pool, which Python refuses once `main` has ended.
        with contextlib.closing(_Helper()) as helper:
            for job in jobs:
                helper.compile(job, folder, False, math.inf)
                done(job)
        return
    with Compilers(count) as compilers:
        for job, error in compilers.each(jobs, folder):
            if error:
                raise error
            done(job)


class Compilers:
    """Helper processes, at most one for each core, that last from one batch of jobs to the next."""

    def __init__(self, count: int = MOST_HELPERS) -> None:
        self.count = min(count, usable_cores(), MOST_HELPERS)
        self._threads = ThreadPoolExecutor(self.count)
        self._helpers = [_Helper() for _ in range(self.count)]
        self._idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()
        for helper in self._helpers:
            self._idle.put(helper)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in self._helpers:
            helper.stop()
        self._threads.shutdown()
        for helper in self._helpers:
            helper.close()

    def each(
        self, jobs: Sequence[Job], folder: Path, deadline: float = math.inf, linked: bool = False
    ) -> Iterator[tuple[Job, Error | None]]:
        """Yield each job once it is compiled, with its error if any. Late jobs are left out.

        If `linked`, each also becomes a module, whose file is named by its symbol.
        """

        def work(job: Job) -> Error | None:
            helper = self._idle.get()
            try:
                helper.compile(job, folder, linked, deadline)
                return None
            except Error as error:
                return error
            finally:
                self._idle.put(helper)

        futures = {self._threads.submit(work, job): job for job in jobs}
        for future in as_completed(futures):
            if not isinstance(future.exception(), TimeoutError):
                yield futures[future], future.result()

    def modules(self, jobs: Sequence[Job], deadline: float) -> list[tuple[Job, bytes | Error]]:
        """Return each job as a module of its own, in order."""
        with tempfile.TemporaryDirectory(prefix="tvmops-", ignore_cleanup_errors=True) as name:
            found = {
                job: error or Path(name, job.symbol).read_bytes()
                for job, error in self.each(jobs, Path(name), deadline, linked=True)
            }
        return [(job, found[job]) for job in jobs if job in found]


class _Helper:
    """A compiling process, which is replaced if it crashes."""

    def __init__(self) -> None:
        self._child, self._owes, self._stopped = Child(__name__, {}), False, False

    def stop(self) -> None:
        self._stopped = True
        self._child.kill()

    def close(self) -> None:
        self._child.close()

    def compile(self, job: Job, folder: Path, linked: bool, deadline: float) -> None:
        """Raise the job's error, or TimeoutError at the deadline. A late answer is dropped."""
        try:
            if self._owes:
                with contextlib.suppress(Error):
                    self._answer(deadline)
            if time.monotonic() >= deadline:
                raise TimeoutError
            self._child.send((job, folder, linked))
            self._owes = True
            self._answer(deadline)
        except Ended as how:
            self._owes = False
            if not self._stopped:
                self._child.close()
                self._child = Child(__name__, {})
            raise UnavailableError(
                f"{job.name}: the compiler's process ended with {how}. Run `tvmops info` to check "
                "the installation."
            ) from None

    def _answer(self, deadline: float) -> None:
        self._child.wait(deadline - time.monotonic())
        self._owes = False
        self._child.receive()


_llvm = threading.Lock()  # LLVM's options are global to the process.


def _compile(job: Job, folder: Path) -> None:
    with _llvm:
        import_tvm()
        from tvmops.codegen import cuda_codegen, llvm_codegen

        if job.is_cuda:
            cuda_codegen.write(job, job.object_file(folder))
        else:
            llvm_codegen.compiled(job).write_to_file(str(job.object_file(folder)))


def serve() -> None:
    """Be a helper: compile each job that arrives, and answer with None or the error."""
    for unneeded in ("torch", "ml_dtypes"):
        sys.modules[unneeded] = None  # type: ignore[assignment]
    with contextlib.suppress(Error):  # It is raised again for the first job.
        import_tvm()

    def answer(request: tuple[Job, Path, bool]) -> None:
        job, folder, linked = request
        # The parent removes this folder, also if it has had to kill the helper.
        tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
        try:
            _compile(job, folder)
            if linked:
                link(job.name, [job], folder, folder / job.symbol)
        except Error:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise UnavailableError(
                f"{job.name}: the kernel could not be compiled ({reason})."
            ) from None

    answer_requests(answer)
