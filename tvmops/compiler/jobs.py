"""Compiles kernels to object files, here or in helper processes.

A helper hides PyTorch and ml_dtypes from TVM, which then starts in a third of the time. It also
keeps TVM's 200 MB out of a process that only calls operators.
"""

import hashlib
import io
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from tvmops.compiler import nvcc, toolchain
from tvmops.compiler.graph import argument, const
from tvmops.compiler.program import Program
from tvmops.compiler.toolchain import check_c_compiler, check_tvm, import_tvm
from tvmops.errors import Error, UnavailableError
from tvmops.runtime.cuda.gpu import EMULATED, PORTABLE
from tvmops.runtime.signature import INNER, Signature, size_slot
from tvmops.runtime.threads import usable_cores
from tvmops.runtime.tuning import main_axes
from tvmops.runtime.variant import Variant
from tvmops.schedules.knobs import Knobs

JOBS_PER_HELPER = 4  # Fewer do not repay a helper's start.
MOST_HELPERS = 16
_HELPER = "import sys; sys.path[:] = sys.argv[1:]; from tvmops.compiler.jobs import serve; serve()"


class Source(Protocol):
    """What kernels are compiled from: an operator, or one variant's trace."""

    @property
    def _signature(self) -> Signature: ...

    def __hash__(self) -> int: ...

    def _program(self, variant: Variant, waits: bool = True) -> Program: ...


@dataclass(frozen=True)
class Traced:
    """One variant of a user's declaration. Two that have the same structure are equal."""

    _signature: Signature
    digest: str
    program: Program = field(compare=False)

    @staticmethod
    def of(signature: Signature, program: Program) -> "Traced":
        return Traced(signature, program.digest(), program)

    def _program(self, variant: Variant, waits: bool = True) -> Program:
        return self.program


@dataclass(frozen=True)
class Job:
    """One kernel to compile."""

    operator: Source
    variant: Variant
    level: str

    @property
    def name(self) -> str:
        return self.operator._signature.name

    @property
    def symbol(self) -> str:
        digest = hashlib.sha256(repr(self.variant).encode()).hexdigest()
        name = self.name.encode("punycode").decode().strip("-").replace("-", "_")
        return f"{name}_{digest[:12]}"

    @property
    def served(self) -> Variant:
        """The variant with what its trace tells a caller."""
        traced = isinstance(self.operator, Traced) and self.operator.program
        return replace(self.variant, outline=traced.outline) if traced else self.variant

    @property
    def knobs(self) -> Knobs:
        tuning, known = self.variant.tuning, {}
        if tuning is None:
            return Knobs()
        if tuning.classes is not None:
            axis = main_axes(self.operator._signature, self.variant.pattern)[-1]
            known[argument(size_slot(axis))] = const(tuning.classes)
        if not tuning.strided:
            known[argument(INNER)] = const(1)
        return Knobs(dict(tuning.settings), known)

    def program(self) -> Program:
        return self.operator._program(self.variant, waits=not self.is_cuda)

    @property
    def is_cuda(self) -> bool:
        return self.level.startswith(PORTABLE)

    def object_file(self, folder: Path) -> Path:
        return folder / f"{self.symbol}.{self.level}.o"


def link(subject: str, jobs: Sequence[Job], folder: Path, module: Path) -> None:
    """Join the object files of jobs for one level into a module."""
    objects = [job.object_file(folder) for job in jobs]
    if not jobs[0].is_cuda:
        toolchain.link(subject, objects, module)
        return
    with zipfile.ZipFile(module, "w") as whole:
        for path in objects:
            with zipfile.ZipFile(path) as part:
                for name in part.namelist():  # A ZipInfo has no date, so a build is repeatable.
                    whole.writestr(zipfile.ZipInfo(name), part.read(name), zipfile.ZIP_DEFLATED)


def compile_all(
    jobs: Sequence[Job], folder: Path, done: Callable[[Job], None] = lambda job: None
) -> None:
    """Write each job's object file into `folder`, and call `done` after each."""
    subject = jobs[0].name
    check_tvm(subject)
    if not all(job.is_cuda for job in jobs):
        check_c_compiler(subject)
    if any(job.is_cuda and job.level != EMULATED for job in jobs):
        nvcc.check(subject)
    helpers = min(usable_cores(), MOST_HELPERS, max(len(jobs) // JOBS_PER_HELPER, 1))
    if helpers == 1 and "tvm" in sys.modules:
        for job in jobs:
            _compile(job, folder)
            done(job)
        return
    queue, processes = iter(jobs), [_start_helper() for _ in range(helpers)]
    with ThreadPoolExecutor(helpers) as pool:
        try:
            for feeder in [pool.submit(_feed, p, queue, folder, done) for p in processes]:
                feeder.result()
        finally:
            for process in processes:
                process.kill()
    for process in processes:
        process.communicate()


_llvm = threading.Lock()  # LLVM's options are global to the process.


def _compile(job: Job, folder: Path) -> None:
    with _llvm:
        import_tvm()
        from tvmops.compiler import codegen, cuda_codegen

        if job.is_cuda:
            cuda_codegen.write(job, job.object_file(folder))
        else:
            codegen.compiled(job).write_to_file(str(job.object_file(folder)))


def _start_helper() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-c", _HELPER, *map(str, sys.path)]
    # In a process group of its own, Ctrl-C reaches only the parent. A helper ends with its input.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )


def _feed(
    process: "subprocess.Popen[bytes]",
    queue: Iterator[Job],
    folder: Path,
    done: Callable[[Job], None],
) -> None:
    assert process.stdin and process.stdout
    for job in queue:
        try:
            process.stdin.write(pickle.dumps((job, folder)))
            process.stdin.flush()
            error = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            raise UnavailableError(
                f"{job.name}: the compiler's process ended with status "
                f"{process.wait()}. Run `tvmops info` to check the installation."
            ) from None
        if error:
            raise error
        done(job)


def serve() -> None:
    """Be a helper: compile each job that arrives, and answer with None or the error."""
    for unneeded in ("torch", "ml_dtypes"):
        sys.modules[unneeded] = None  # type: ignore[assignment]
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    requests = io.BufferedReader(io.FileIO(0))
    while requests.peek(1):
        try:
            _compile(*pickle.load(requests))
            answers.write(pickle.dumps(None))
        except Error as error:
            answers.write(pickle.dumps(error))
