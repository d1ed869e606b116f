"""Compiles kernels to object files, here or in helper processes.

A helper hides PyTorch and ml_dtypes from TVM, which then starts in a third of the time. It also
keeps TVM's 200 MB out of a process that only calls operators, and a crash out of a tuning job.
"""

import contextlib
import io
import math
import os
import pickle
import queue
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Self, TypeVar

from tvmops.compiler import nvcc
from tvmops.compiler.jobs import Job, link
from tvmops.compiler.toolchain import check_c_compiler, check_tvm, import_tvm
from tvmops.errors import Error, UnavailableError
from tvmops.runtime.cuda.gpu import EMULATED
from tvmops.runtime.threads import usable_cores

T = TypeVar("T")
JOBS_PER_HELPER = 4  # Fewer do not repay a helper's start.
MOST_HELPERS = 16
_HELPER = (
    "import sys; sys.path[:] = sys.argv[1:]; from tvmops.compiler.compilers import serve; serve()"
)


def check_tools(jobs: Sequence[Job]) -> None:
    subject = jobs[0].name
    check_tvm(subject)
    if not all(job.is_cuda for job in jobs):
        check_c_compiler(subject)
    if any(job.is_cuda and job.level != EMULATED for job in jobs):
        nvcc.check(subject)


def compile_all(
    jobs: Sequence[Job], folder: Path, done: Callable[[Job], None] = lambda job: None
) -> None:
    """Write each job's object file into `folder`, and call `done` after each."""
    check_tools(jobs)
    count = max(len(jobs) // JOBS_PER_HELPER, 1)
    if min(count, usable_cores()) == 1 and "tvm" in sys.modules:
        for job in jobs:
            _compile(job, folder)
            done(job)
        return
    with Compilers(count) as compilers:
        for job, error in compilers.each(jobs, folder, lambda job: None):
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
            helper.process.communicate()

    def each(
        self,
        jobs: Sequence[Job],
        folder: Path,
        then: Callable[[Job], T],
        deadline: float = math.inf,
    ) -> Iterator[tuple[Job, T | Error]]:
        """Yield what `then` makes of each compiled job, or its error. Late jobs are left out."""

        def work(job: Job) -> T | Error:
            helper = self._idle.get()
            try:
                helper.compile(job, folder, deadline)
                return then(job)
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

            def linked(job: Job) -> bytes:
                link(job.name, [job], Path(name), path := Path(name, job.symbol))
                return path.read_bytes()

            found = dict(self.each(jobs, Path(name), linked, deadline))
        return [(job, found[job]) for job in jobs if job in found]


class _Helper:
    def __init__(self) -> None:
        self._stopped, self._owed = False, 0
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-c", _HELPER, *map(str, sys.path)]
        # In its own process group, Ctrl-C reaches only the parent. A helper ends with its input.
        self.process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def stop(self) -> None:
        self._stopped = True
        self.process.kill()

    def compile(self, job: Job, folder: Path, deadline: float) -> None:
        """Raise the job's error, or TimeoutError at the deadline. A late answer is dropped."""
        try:
            while self._owed:
                self._answer(deadline)
            if time.monotonic() >= deadline:
                raise TimeoutError
            assert self.process.stdin
            request = memoryview(pickle.dumps((job, folder)))
            while request:
                request = request[self.process.stdin.write(request) :]
            self._owed += 1
            error = self._answer(deadline)
        except (EOFError, BrokenPipeError):
            error = UnavailableError(
                f"{job.name}: the compiler's process ended with status {self.process.wait()}. "
                "Run `tvmops info` to check the installation."
            )
            self._owed = 0
            if not self._stopped:
                self.process.communicate()
                self._start()
        if error:
            raise error

    def _answer(self, deadline: float) -> Error | None:
        assert self.process.stdout
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        if not poll.poll(
            None if deadline == math.inf else max(deadline - time.monotonic(), 0) * 1e3
        ):
            raise TimeoutError
        self._owed -= 1
        return pickle.load(self.process.stdout)


_llvm = threading.Lock()  # LLVM's options are global to the process.


def _compile(job: Job, folder: Path) -> None:
    with _llvm:
        import_tvm()
        from tvmops.compiler import codegen, cuda_codegen

        if job.is_cuda:
            cuda_codegen.write(job, job.object_file(folder))
        else:
            codegen.compiled(job).write_to_file(str(job.object_file(folder)))


def serve() -> None:
    """Be a helper: compile each job that arrives, and answer with None or the error."""
    for unneeded in ("torch", "ml_dtypes"):
        sys.modules[unneeded] = None  # type: ignore[assignment]
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    requests = io.BufferedReader(io.FileIO(0))
    with contextlib.suppress(Error):  # It is raised again for the first job.
        import_tvm()
    while requests.peek(1):
        job, folder = pickle.load(requests)
        error: Error | None = None
        try:
            _compile(job, folder)
        except Error as raised:
            error = raised
        except Exception as raised:
            reason = str(raised).partition("\n")[0]
            error = UnavailableError(f"{job.name}: the kernel could not be compiled ({reason}).")
        with contextlib.suppress(BrokenPipeError):
            answers.write(pickle.dumps(error))
