"""Loads a bundle: operators that were compiled ahead of time, and never compile."""

import functools
import hashlib
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmops.errors import (
    CorruptFileError,
    Error,
    InvalidArgumentError,
    MissingNameError,
    UnavailableError,
)
from tvmops.runtime import advice, manifest
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, Gpu, can_run, capability_of
from tvmops.runtime.cuda.kernel import CudaKernel
from tvmops.runtime.derived import Mapped, Step, Tangent, bundled_step
from tvmops.runtime.differentiable import Arrays, Positions
from tvmops.runtime.library import CpuKernel, Kernel, open_library
from tvmops.runtime.linear.operator import linear_of
from tvmops.runtime.manifest import Entry, Module, Samples
from tvmops.runtime.operator import Operator
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant


class Bundle:
    """The operators of a bundle, as attributes."""

    def __init__(self, folder: Path, level: str | None = None) -> None:
        self._folder = folder
        self._manifest = manifest.read(folder / manifest.FILE_NAME)
        # What was verified is kept, so that a later build into the folder changes nothing here.
        contents = {listed: _verified(folder, listed) for listed in self._manifest.files}
        self._cuda = {
            m.target: contents[m] for m in self._manifest.modules if m.target.startswith(PORTABLE)
        }
        self._samples = {f: data for f, data in contents.items() if isinstance(f, Samples)}
        self._levels = (level,) if level else runnable_levels()
        modules = {module.target: module for module in self._manifest.modules}
        self._module = next((modules[level] for level in self._levels if level in modules), None)
        if not (self._module or self._cuda):
            raise self._no_code(str(folder), None)
        self._library = self._module and open_library(
            folder / self._module.file, contents[self._module]
        )
        self._operators = {
            e.signature.name: BundledOperator(self, e) for e in self._manifest.operators
        }
        vars(self).update(self._operators)
        if (loss := self._operators.get("softmax_with_cross_entropy")) and not loss._origin:
            vars(self).setdefault("linear_cross_entropy", linear_of(loss))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise MissingNameError(
            f"{self._folder}: the bundle has no operator named {name}. "
            f"It has {', '.join(self._operators)}."
        )

    def __repr__(self) -> str:
        targets = ", ".join([*([self._module.target] if self._module else []), *self._cuda])
        return f"<tvmops bundle {self._folder} ({targets}): {', '.join(self._operators)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._folder,)

    def _kernel(self, name: str, symbol: str, variant: Variant, gpu: Gpu | None) -> Kernel:
        try:
            if gpu is None and self._library:
                return CpuKernel(self._library, symbol, variant)
            for target in sorted(self._cuda, reverse=True):
                if gpu and can_run(gpu, target):
                    return CudaKernel(self._cuda[target], symbol, variant, gpu)
        except (AttributeError, KeyError):  # From a library, and from an archive.
            raise CorruptFileError(
                f"{self._folder}: the module lacks a kernel of {name} that the manifest lists. "
                "Build the bundle again."
            ) from None
        raise self._no_code(name, gpu)

    def _no_code(self, subject: str, gpu: Gpu | None) -> UnavailableError:
        held = ", ".join(module.target for module in self._manifest.modules)
        if gpu is None:
            found = f"this processor runs {', '.join(self._levels)}"
            remedy = "Build it on such a machine, with `--target native`"
            if self._cuda:
                remedy += ", or use a GPU (`--device cuda` in a command)"
        elif can_run(gpu, PORTABLE):
            found = f"{gpu.name} is {gpu.target}"
            remedy = (
                f"Build it with `--target {gpu.target if capability_of(gpu.target) else PORTABLE}`"
            )
        else:
            found, remedy = f"{gpu.name} is {gpu.target}", f"The kernels need sm_{OLDEST} or later"
        return UnavailableError(
            f"{subject}: the bundle has code for {held}, but {found}. {remedy}."
        )


class BundledOperator(Operator[...]):
    """An operator whose kernels are in a bundle."""

    def __init__(self, bundle: Bundle, entry: Entry, path: str = "") -> None:
        """`path` has the steps by which this one is derived, if it is."""
        super().__init__(entry.signature)
        self._path, self._derived = path, dict[str, BundledOperator]()
        self._bundle, self._entry, self._origin = bundle, entry, entry.origin
        self._samples = bundle._samples[entry.samples] if entry.samples else None
        plain = (kernel for kernel in entry.kernels.items() if not kernel[1].tuning)
        self._variants = dict(sorted(plain, key=lambda kernel: kernel[1].generality))
        self._open = functools.cache(functools.partial(bundle._kernel, self.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._bundle, self.__name__)

    def cache_key(self) -> str:
        return self._bundle._manifest.modules[0].sha256

    def _derive(self, step: Step) -> Operator[...]:
        name, signature = "tangent" if isinstance(step, Tangent) else "mapped", self._signature
        own, path = bundled_step(name, signature), f"{self._path} {name}".strip()
        tables = {spec.name for spec in signature.inputs if spec.neutral}
        if path not in self._entry.derived or (
            isinstance(step, Mapped) and tables & {*step.inputs}
        ):
            raise self._lacks_derivative()
        if path not in self._derived:
            entry = replace(
                self._entry, signature=own.signature(signature), kernels=self._entry.derived[path]
            )
            self._derived[path] = BundledOperator(self._bundle, entry, path)
        return self._derived[path]

    def _lacks_derivative(self) -> UnavailableError:
        manifest, folder = self._bundle._manifest, self._bundle._folder
        held = bool(self._entry.derived)
        return UnavailableError(advice.for_derivatives(manifest, folder, self.__name__, held))

    def _always_mapped(self, arrays: Arrays) -> Positions:
        given = (n for n, array in enumerate(arrays) if array is not None)
        specs = self._signature.inputs
        return () if self._signature.broadcasts else tuple(n for n in given if not specs[n].neutral)

    def _tangent_inputs(
        self, arrays: Arrays, tangents: Mapping[int, Any], zeros_like: Callable[[Any], Any]
    ) -> Arrays:
        """Its kernels take every tangent."""
        moving = {name for variant in self._variants.values() for name in variant.gradients}
        floats = (n for n, x in enumerate(arrays) if x is not None and "float" in str(x.dtype))
        still = (n for n in floats if self._names[n] in moving and n not in tangents)
        zeros = {n: zeros_like(arrays[n]) for n in still}
        return super()._tangent_inputs(arrays, {**tangents, **zeros}, zeros_like)

    def _may_return_tuple(self) -> bool:
        return any(variant.spec.is_tuple for variant in self._variants.values())

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        bundle = self._bundle
        target = gpu.target if gpu else bundle._module.target if bundle._module else ""
        for symbol, other in self._entry.kernels.items():
            fits = other.tuning and other.tuning.fits(target, extent)
            if fits and replace(other, tuning=None) == variant:
                return self._open(symbol, other, gpu)
        for symbol, other in self._variants.items():
            if other.serves(variant, self._signature):
                return self._open(symbol, other, gpu)
        if self._path:
            raise self._lacks_derivative()
        raise UnavailableError(
            advice.for_missing(bundle._manifest, bundle._folder, self._entry, variant)
        )


def load(path: str | os.PathLike[str]) -> Bundle:
    """Load the bundle that `tvmops build` wrote to a folder. This needs no TVM and no compiler.

    A bundle is native code: load only those that you trust.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"load: path is {path!r}, but must be a bundle's folder.")
    folder = Path(path).absolute()
    if folder.name == manifest.FILE_NAME:
        folder = folder.parent
    try:
        if not (folder / manifest.FILE_NAME).is_file():
            found = f"has no {manifest.FILE_NAME}" if folder.is_dir() else "is not a folder"
            raise UnavailableError(
                f"{path}: this {found if folder.exists() else 'does not exist'}, so it is not a "
                f"bundle. To make one, run `tvmops build -o {shlex.quote(str(path))}`."
            )
        return _latest(folder)
    except OSError as error:
        raise UnavailableError(
            f"{error.filename or path}: this cannot be read ({error.strerror})."
        ) from None


def _latest(folder: Path) -> Bundle:
    """Start again if a build replaces the bundle meanwhile, and so deletes the old modules."""
    path = folder / manifest.FILE_NAME
    while True:
        before = path.stat()
        try:
            return Bundle(folder)
        except (Error, OSError):
            if os.path.samestat(path.stat(), before):
                raise


def _verified(folder: Path, listed: Module | Samples) -> bytes:
    path = folder / listed.file
    # Where each file is a link, as in a mounted volume, the bundle is where its manifest is.
    homes = folder.resolve(), (folder / manifest.FILE_NAME).resolve().parent
    if not path.is_file():
        problem = "is missing"
    elif not any(map(path.resolve().is_relative_to, homes)):
        problem = "is a link to a file outside the bundle"
    elif hashlib.sha256(data := path.read_bytes()).hexdigest() != listed.sha256:
        problem = "does not match the manifest's checksum"
    else:
        return data
    kind = "module" if isinstance(listed, Module) else "file of samples"
    raise CorruptFileError(f"{path}: the {kind} {problem}. Copy or build the bundle again.")
