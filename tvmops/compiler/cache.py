"""Compiles a variant on first use, and keeps its module on disk for later processes."""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tvmops.compiler.compilers import compile_all
from tvmops.compiler.jobs import Job, Source, Traced, link
from tvmops.errors import UnavailableError
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, Gpu, can_run
from tvmops.runtime.cuda.kernel import CudaKernel
from tvmops.runtime.library import CpuKernel, open_library
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import Variant

T = TypeVar("T")
_DIGEST_BYTES = 32
_PACKAGE = Path(__file__).parents[1]


def folder() -> Path:
    """Return where compiled modules are kept."""
    if named := os.environ.get("TVMOPS_CACHE_DIR"):
        return Path(named).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tvmops")


def modules() -> list[Path]:
    """Return the cached modules."""
    found = folder().glob(f"*-{'[0-9a-f]' * 32}.*")
    return sorted(path for path in found if path.suffix in (".so", ".zip"))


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


def module(subject: str, key: str, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Read the module that is kept under `key`. If none is whole, have `build` write it first."""
    path = folder() / f"{subject}-{key}"
    if _is_whole(path):
        return read(path)
    with _locked(path), tempfile.TemporaryDirectory(prefix="tvmops-") as work:
        if _is_whole(path):
            return read(path)
        built = Path(work, path.name)
        build(built)
        data = built.read_bytes()
        data += hashlib.sha256(data).digest()
        try:
            write_atomically(path, data)
        except OSError as error:
            warnings.warn(
                f"{subject}: the kernel cannot be cached in {path.parent} ({error.strerror}), so "
                "each process compiles it again. Set TVMOPS_CACHE_DIR to a writeable folder.",
                stacklevel=2,
            )
            built.write_bytes(data)
            return read(built)
    return read(path)


def _compile(job: Job, path: Path) -> None:
    compile_all([job], path.parent)
    link(job.name, [job], path.parent, path)


def _source_digest() -> str:
    """Hash the code that shapes a kernel: declarations, compiler, rules and calling convention."""
    digest = hashlib.sha256((_PACKAGE / "version.py").read_bytes())
    for name in ("ops", "compiler", "schedules", "runtime"):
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


def _is_whole(path: Path) -> bool:
    """Tell whether a module ends with the hash of the rest, which the loader does not mind."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep others from compiling the same module. Without the lock they only repeat the work."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=60))
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that a reader sees all of the old one or all of the new."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
