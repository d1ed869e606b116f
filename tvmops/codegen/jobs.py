"""One kernel to compile, and the joining of compiled ones into a module."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tvmops.codegen import toolchain
from tvmops.codegen.cuda_launcher import launcher
from tvmops.ir.graph import argument, const
from tvmops.ir.program import Program
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.cuda.kernel import DESCRIPTION, LAUNCHER
from tvmops.runtime.cuda.launches import Description
from tvmops.runtime.signature import INNER, Signature, size_slot
from tvmops.runtime.tuning import main_axes
from tvmops.runtime.variant import Variant
from tvmops.schedules.knobs import Knobs


class Source(Protocol):
    """What kernels are compiled from: an operator, or one variant's trace."""

    @property
    def _signature(self) -> Signature: ...

    def __hash__(self) -> int: ...

    def _program(self, variant: Variant, waits: bool = True) -> Program: ...

    def _traced_spec(self, variant: Variant, waits: bool) -> CallSpec | None:
        """Return None if the signature says it all."""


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

    def _traced_spec(self, variant: Variant, waits: bool) -> CallSpec:
        return self.program.spec


@dataclass(frozen=True)
class Job:
    """One kernel to compile. If it is `beside_other_levels` in a library, its symbol differs.

    So does that of a bundle's tangents or mapped calls, which has the steps to it as its `path`.
    """

    operator: Source
    variant: Variant
    level: str
    beside_other_levels: bool = False
    path: str = ""

    @property
    def name(self) -> str:
        return self.operator._signature.name

    @property
    def symbol(self) -> str:
        text = repr(self.variant) + self.path + self.level * self.beside_other_levels
        digest = hashlib.sha256(text.encode()).hexdigest()
        name = self.name.encode("punycode").decode().strip("-").replace("-", "_")
        return f"{name}_{digest[:12]}"

    @property
    def served(self) -> Variant:
        """The variant with what a caller must know of its kernel."""
        spec = self.operator._traced_spec(self.variant, waits=not self.is_cuda)
        return self.variant.compiled(self.operator._signature, spec)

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

    def cuda_file(self, folder: Path, suffix: str) -> bytes:
        """Return one of the files that compiling for CUDA has left."""
        with zipfile.ZipFile(self.object_file(folder)) as archive:
            return archive.read(self.symbol + suffix)

    def launches(self, folder: Path) -> Description:
        return Description.from_json(self.cuda_file(folder, DESCRIPTION))

    def launcher(self, folder: Path) -> str:
        return launcher(self.symbol, self.operator._signature, self.served, self.launches(folder))


def link(
    subject: str, jobs: Sequence[Job], folder: Path, module: Path, portable: bool = False
) -> None:
    """Join the object files of jobs for one level into a module."""
    objects = [job.object_file(folder) for job in jobs]
    if not jobs[0].is_cuda:
        toolchain.link(subject, [toolchain.CPU_LAUNCHER, *objects], module, portable=portable)
        return
    source, library = (module.with_name(f"{module.name}.launcher.{end}") for end in ("c", "so"))
    source.write_text("".join(['#include "queue.h"\n', *(job.launcher(folder) for job in jobs)]))
    toolchain.link(subject, [source], library, portable=portable)
    with zipfile.ZipFile(module, "w") as whole:

        def add(name: str, data: bytes) -> None:  # A ZipInfo has no date, so a build repeats.
            whole.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)

        add(LAUNCHER, library.read_bytes())
        for path in objects:
            with zipfile.ZipFile(path) as part:
                for name in part.namelist():
                    add(name, part.read(name))
