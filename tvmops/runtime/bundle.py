"""Loads a bundle: operators that were compiled ahead of time, and never compile."""

import ctypes
import hashlib
import os
import shlex
from pathlib import Path
from typing import Any

from tvmops.errors import CorruptFileError, InvalidArgumentError, UnavailableError
from tvmops.runtime import manifest
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.library import Kernel, open_library
from tvmops.runtime.manifest import Entry, Module
from tvmops.runtime.operator import Operator
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import Variant


class MissingOperatorError(UnavailableError, AttributeError):
    """A bundle has no operator of that name. As an AttributeError, it lets hasattr() work."""


class Bundle:
    """The operators of a bundle, as attributes."""

    def __init__(self, folder: Path, level: str | None = None) -> None:
        self._folder = folder
        self._manifest = manifest.read(folder / manifest.FILE_NAME)
        for module in self._manifest.modules:
            _verify(folder, module)
        self._module = self._best_module((level,) if level else runnable_levels())
        library = open_library(folder / self._module.file)
        entries = self._manifest.operators
        self._operators = {e.signature.name: BundledOperator(self, e, library) for e in entries}
        vars(self).update(self._operators)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise MissingOperatorError(
            f"{self._folder}: the bundle has no operator named {name}. "
            f"It has {', '.join(self._operators)}."
        )

    def __repr__(self) -> str:
        return (
            f"<tvmops bundle {self._folder} ({self._module.target}): {', '.join(self._operators)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._folder,)

    def _best_module(self, levels: tuple[str, ...]) -> Module:
        modules = {module.target: module for module in self._manifest.modules}
        for level in levels:
            if level in modules:
                return modules[level]
        raise UnavailableError(
            f"{self._folder}: the bundle has code for {', '.join(modules)}, but this processor "
            f"runs {', '.join(levels)}. Build it on such a machine, with `--target native`."
        )

    def _build_command(self, wanted: Variant, inputs: set[str]) -> str:
        """Return the command that builds this bundle with one more variant."""
        variants = [wanted, *(v for e in self._manifest.operators for v in e.kernels.values())]
        flags = [f"--dtype {variant.dtype}" for variant in variants]
        for variant in variants:
            usual = (variant.dtype, variant.compute_type, INDEX)
            flags += [f"--with {n}:{t}" for n, t in variant.types if t not in usual and n in inputs]
        words = ["tvmops build", *self._operators, "-o", shlex.quote(str(self._folder))]
        return " ".join([*words, *sorted(set(flags))])


class BundledOperator(Operator[...]):
    """An operator whose kernels are in a bundle."""

    def __init__(self, bundle: Bundle, entry: Entry, library: ctypes.CDLL) -> None:
        super().__init__(entry.signature)
        self._bundle = bundle
        kernels = (Kernel(library, symbol, variant) for symbol, variant in entry.kernels.items())
        self._kernels = sorted(
            kernels, key=lambda k: (len(k.variant.types), len(k.variant.gradients))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._bundle, self.__name__)

    def _kernel(self, variant: Variant) -> Kernel:
        for kernel in self._kernels:
            if kernel.variant.serves(variant, self._signature):
                return kernel
        command = self._bundle._build_command(variant, set(self._names))
        raise UnavailableError(
            f"{self.__name__}: the bundle has no kernel for {variant}. To include it, "
            f"run `{command}`."
        )


def load(path: str | os.PathLike[str]) -> Bundle:
    """Load the bundle that `tvmops build` wrote to a folder. This needs no TVM and no compiler.

    A bundle is native code: load only those that you trust.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"load: path is {path!r}, but must be a bundle's folder.")
    folder = Path(path).absolute()
    try:
        if not (folder / manifest.FILE_NAME).is_file():
            found = f"has no {manifest.FILE_NAME}" if folder.is_dir() else "is not a folder"
            raise UnavailableError(
                f"{path}: this {found if folder.exists() else 'does not exist'}, so it is not a "
                f"bundle. To make one, run `tvmops build -o {shlex.quote(str(path))}`."
            )
        return Bundle(folder)
    except OSError as error:
        raise UnavailableError(
            f"{error.filename}: this cannot be read ({error.strerror})."
        ) from None


def _verify(folder: Path, module: Module) -> None:
    path = folder / module.file
    if not path.is_file():
        problem = "is missing"
    elif hashlib.sha256(path.read_bytes()).hexdigest() != module.sha256:
        problem = "does not match the manifest's checksum"
    else:
        return
    raise CorruptFileError(f"{path}: the module {problem}. Copy or build the bundle again.")
