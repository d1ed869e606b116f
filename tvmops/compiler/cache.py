"""Compiles a variant on first use, and keeps its module on disk for later processes."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tvmops.compiler import toolchain
from tvmops.compiler.jobs import Job, compile_all
from tvmops.runtime.library import Kernel, open_library
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import Variant

if TYPE_CHECKING:
    from tvmops.compiler.declaration import Declared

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
    return sorted(folder().glob(f"*-{'[0-9a-f]' * 32}.so"))


@functools.cache
def kernel(operator: "Declared[...]", variant: Variant, level: str | None = None) -> Kernel:
    """Return a variant's kernel, by default for the best level that this processor runs."""
    job = Job(operator, variant, level or runnable_levels()[0])
    path = folder() / f"{operator.__name__}-{_key(job)}.so"
    if not _is_whole(path):
        with _locked(path):
            if not _is_whole(path):
                return Kernel(_build(job, path), job.symbol, variant)
    return Kernel(open_library(path), job.symbol, variant)


def _source_digest() -> str:
    """Hash the code that shapes a kernel: declarations, compiler, rules and calling convention."""
    digest = hashlib.sha256((_PACKAGE / "version.py").read_bytes())
    for name in ("ops", "compiler", "schedules", "runtime"):
        for path in sorted((_PACKAGE / name).rglob("*")):
            if path.suffix in (".py", ".c"):
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


_SOURCE_AT_IMPORT = _source_digest()


def _key(job: Job) -> str:
    # Files may change under a running process, which then holds old code and imports new. With
    # both digests in the key, such a mixture never passes for either version.
    parts = (_SOURCE_AT_IMPORT, _source_digest(), job.symbol, job.level)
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


def _build(job: Job, path: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="tvmops-") as name:
        work = Path(name)
        compile_all([job], work)
        toolchain.link(job.operator.__name__, [job.object_file(work)], work / path.name)
        data = (work / path.name).read_bytes()
        try:
            write_atomically(path, data + hashlib.sha256(data).digest())
        except OSError as error:
            warnings.warn(
                f"{job.operator.__name__}: the kernel cannot be cached in {path.parent} "
                f"({error.strerror}), so each process compiles it again. Set TVMOPS_CACHE_DIR to "
                "a folder that can be written.",
                stacklevel=2,
            )
            return open_library(work / path.name)
    return open_library(path)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that a reader sees all of the old one or all of the new."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
