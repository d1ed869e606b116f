"""Compiles a variant on first use, and keeps its module on disk for later processes."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from tvmops.artifacts import cache_folder
from tvmops.artifacts.atomic import write_atomically
from tvmops.codegen.compilers import compile_all
from tvmops.codegen.jobs import Job, Source, Traced, link
from tvmops.codegen.toolchain import work_folder
from tvmops.errors import UnavailableError
from tvmops.runtime import fields
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, Gpu, can_run
from tvmops.runtime.cuda.kernel import CudaKernel
from tvmops.runtime.library import CpuKernel, open_library
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import Variant

T = TypeVar("T")
LOCK_SECONDS = 60  # After this, a process compiles what another is still compiling.
_DIGEST_BYTES = 32
_PACKAGE = Path(__file__).parents[1]
_AROUND_KERNELS = {"integrations", "check", "tune", "bench", "cli"}  # The packages that shape none.


@functools.cache
def kernel(operator: Source, variant: Variant, level: str | None = None) -> CpuKernel:
    """Return a variant's kernel, by default for the best level that this processor runs."""
    job = Job(operator, variant, level or runnable_levels()[0])
    library = module(job.name, f"{_key(job)}.so", functools.partial(_compile, job), open_library)
    return CpuKernel(library, job.symbol, job.served)


@functools.cache
def cuda_kernel(operator: Source, variant: Variant, gpu: Gpu) -> CudaKernel:
    if not can_run(gpu, PORTABLE):
        raise UnavailableError(
            f"{operator._signature.name}: {gpu.name} is {gpu.target}, but the CUDA kernels need "
            f"sm_{OLDEST} or later. Move the arrays to a newer GPU, or to the host."
        )
    job = Job(operator, variant, gpu.target)
    data = module(job.name, f"{_key(job)}.zip", functools.partial(_compile, job), Path.read_bytes)
    return CudaKernel(data[:-_DIGEST_BYTES], job.symbol, job.served, gpu)


@functools.cache
def spec(operator: Source, variant: Variant, waits: bool) -> CallSpec:
    """Return what tracing a built-in tells of a variant."""

    def trace(path: Path) -> None:
        path.write_text(json.dumps(asdict(operator._program(variant, waits).spec)))

    job = Job(operator, variant, f"spec {waits}")
    data = module(job.name, f"{_key(job)}.json", trace, Path.read_bytes)
    return fields.read(CallSpec, json.loads(data[:-_DIGEST_BYTES]), "the spec")


def module(subject: str, key: str, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Read the module that is kept under `key`. If none is whole, have `build` write it first."""
    path = cache_folder.path_of(subject, key)
    with contextlib.suppress(OSError, UnavailableError):
        return _read_kept(path, read)
    with _locked(path):
        with contextlib.suppress(OSError, UnavailableError):
            return _read_kept(path, read)
        with work_folder(subject) as work:
            build(built := work / path.name)
            with built.open("r+b") as file:
                file.write(_seal(path, file.read()))
            try:
                _keep(path, built.read_bytes())
                return _read_kept(path, read)
            except OSError as error:
                reason = error.strerror
            except UnavailableError:
                reason = "the system loads no code from there"
            found = read(built)
    warnings.warn(
        f"{subject}: the kernel cannot be cached in {path.parent} ({reason}), so each process "
        "compiles it again. Set TVMOPS_CACHE_DIR to a folder that only you can write to.",
        stacklevel=2,
    )
    return found


def _keep(path: Path, data: bytes) -> None:
    cache_folder.create()
    cache_folder.make_room(len(data))
    write_atomically(path, data, 0o600)


def _read_kept(path: Path, read: Callable[[Path], T]) -> T:
    """Raise OSError unless the module is there, is whole, and can only be this user's."""
    cache_folder.check_private(path.parent)
    cache_folder.check_private(path)
    data = path.read_bytes()
    if _seal(path, data[:-_DIGEST_BYTES]) != data[-_DIGEST_BYTES:]:
        raise OSError(errno.EIO, "it does not read back as it was written")
    cache_folder.mark_used(path)
    return read(path)


def _seal(path: Path, code: bytes) -> bytes:
    """Return the hash that ends a module, which the loader does not mind. It fits one name only."""
    return hashlib.sha256(os.fsencode(path.name) + code).digest()


def _compile(job: Job, path: Path) -> None:
    compile_all([job], path.parent)
    link(job.name, [job], path.parent, path)


def _source_digest() -> str:
    """Hash the code that shapes a kernel: declarations, compiler, rules and calling convention."""
    digest = hashlib.sha256((_PACKAGE / "version.py").read_bytes())
    for name in sorted({p.parent.name for p in _PACKAGE.glob("*/__init__.py")} - _AROUND_KERNELS):
        for path in sorted((_PACKAGE / name).rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


_SOURCE_AT_IMPORT = _source_digest()


def _key(job: Job) -> str:
    # Files may change under a running process, which then holds old code and imports new. With
    # both digests in the key, such a mixture never passes for either version.
    structure = job.operator.digest if isinstance(job.operator, Traced) else ""
    parts = (_SOURCE_AT_IMPORT, _source_digest(), structure, job.symbol, job.level)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep others from compiling the same module. Without the lock they only repeat the work."""
    import filelock

    lock = path.with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
            cache_folder.create()
            stack.enter_context(filelock.FileLock(lock, timeout=LOCK_SECONDS, mode=0o600))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()
