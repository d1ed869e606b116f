"""The outside tools that compiling needs: TVM, a C compiler to link, and a folder to work in."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tvmops.child import run_tool
from tvmops.errors import UnavailableError

TVM_VERSIONS = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
_TVM_MODULES = {"apache-tvm": "tvm", "apache-tvm-ffi": "tvm_ffi"}
CPU_LAUNCHER = Path(__file__).with_name("launcher.c")
_FLAGS = (
    *("-std=gnu11", "-O1", "-fwrapv", "-s", f"-I{CPU_LAUNCHER.parent}"),
    "-Wl,-Bsymbolic-functions",  # A kernel calls its own steps, whatever else is loaded.
    # Some systems' compilers assume a recent processor.
    *(["-march=x86-64"] if platform.machine() == "x86_64" else []),
)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def check_tvm(subject: str) -> None:
    """Raise unless the pinned versions are what Python would import. Others crash, not raise."""
    for package, wanted in TVM_VERSIONS.items():
        found = installed_version(package)
        if found is None or found.partition("+")[0] != wanted:
            raise _no_tvm(subject, f"{package} is {found or 'not installed'}")
        name = _TVM_MODULES[package]
        if not ((spec := importlib.util.find_spec(name)) and spec.origin):
            raise _no_tvm(subject, f"{name} cannot be imported")
        own = importlib.metadata.distribution(package).locate_file(f"{name}/__init__.py")
        if Path(spec.origin).resolve() != Path(str(own)).resolve():
            raise UnavailableError(
                f"{subject}: compiling needs {package} {wanted}, but {spec.origin} hides the one "
                "that is installed. Take its folder off PYTHONPATH, or load a bundle that was "
                "built elsewhere."
            )


def _no_tvm(subject: str, problem: str) -> UnavailableError:
    pins = " ".join(f"{package}=={version}" for package, version in TVM_VERSIONS.items())
    return UnavailableError(
        f"{subject}: compiling needs TVM, but {problem}. Run `pip install {pins}`, or load a "
        "bundle that was built elsewhere."
    )


@functools.cache
def import_tvm(without_torch: bool = False) -> None:
    """Import TVM, and undo its replacing of the interpreter's exception hook.

    `without_torch` saves the seconds that TVM would spend on importing PyTorch.
    """
    check_tvm("tvmops")
    hook = sys.excepthook
    if hidden := without_torch and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm")
    except ImportError as error:
        raise _no_tvm("tvmops", f"importing it failed ({error})") from None
    finally:
        sys.excepthook = hook
        if hidden:
            del sys.modules["torch"]


class _Lazy:
    """A module that needs TVM, and is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        import_tvm()
        return getattr(importlib.import_module(self._name), attribute)


te: Any = _Lazy("tvmops.te")
tirx: Any = _Lazy("tvm.tirx")


def c_compiler() -> list[str] | None:
    """Return the command that CC names, or else the first usual one on the path."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError:  # A quote is left open, so it names nothing.
        return None
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    return None


def check_c_compiler(subject: str) -> list[str]:
    if command := c_compiler():
        return command
    named = f" at {os.environ['CC']!r}, which CC names" if os.environ.get("CC") else ""
    raise UnavailableError(
        f"{subject}: linking a kernel needs a C compiler, but none was found{named}. Install gcc "
        "or clang (`apt install gcc` on Debian or Ubuntu), or load a bundle that was built "
        "elsewhere."
    )


@contextlib.contextmanager
def work_folder(subject: str) -> Iterator[Path]:
    """Yield a temporary folder for object files, and say what to do if it cannot be written."""
    try:
        with tempfile.TemporaryDirectory(prefix="tvmops-", ignore_cleanup_errors=True) as name:
            yield Path(name)
    except OSError as error:
        raise UnavailableError(
            f"{subject}: compiling in a temporary folder failed ({error.strerror}). If it is full "
            "or read-only, set TMPDIR to another."
        ) from None


def link(
    subject: str, files: Sequence[Path], library: Path, *flags: str, portable: bool = False
) -> None:
    """Link object files and C sources into a library that needs only the C library.

    A `portable` one names no version of glibc's functions, so an older glibc loads it too.
    """
    libraries = _empty_glibc(subject, library.parent) if portable else ["-pthread", "-lm"]
    _run_c_compiler(subject, library, *_FLAGS, *flags, *map(str, files), *libraries)


def _empty_glibc(subject: str, folder: Path) -> list[str]:
    """Return flags that link to glibc's names alone. Before 2.34 it was in four files."""
    stubs = [folder / name for name in ("libm.so.6", "libpthread.so.0", "libdl.so.2", "libc.so.6")]
    for stub in (stub for stub in stubs if not stub.exists()):
        _run_c_compiler(subject, stub, "-nostdlib", f"-Wl,-soname,{stub.name}", "-xc", os.devnull)
    # Packed relocations are some systems' default, and need the loader of glibc 2.36.
    return [
        "-nodefaultlibs",
        "-Wl,--no-as-needed,-z,nopack-relative-relocs",
        *map(str, stubs),
        "-lgcc",
    ]


def _run_c_compiler(subject: str, library: Path, *words: str) -> None:
    command = [*check_c_compiler(subject), "-shared", "-fPIC", *words, "-o", str(library)]
    done = run_tool(command)
    if done.returncode or not library.exists():
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise UnavailableError(
            f"{subject}: the C compiler {command[0]} could not link a kernel ({reason}). Install "
            "gcc or clang with the C library's headers (`apt install gcc libc6-dev` on "
            "Debian or Ubuntu)."
        )
