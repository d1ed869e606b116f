"""Builds a bundle: chooses its variants, compiles them for each target, and writes the folder."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmops.compiler import nvcc
from tvmops.compiler.cache import write_atomically
from tvmops.compiler.declaration import Declared
from tvmops.compiler.jobs import Job, compile_all, link
from tvmops.compiler.variants import variants
from tvmops.errors import Error, InvalidArgumentError, NoGradientError
from tvmops.runtime import manifest
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, capability_of
from tvmops.runtime.manifest import Entry, Manifest, Module
from tvmops.runtime.processor import X86_LEVELS, portable_levels, runnable_levels
from tvmops.runtime.variant import Variant
from tvmops.version import VERSION

DEFAULT_TYPES = ("float32", "bfloat16")
_MODULE_NAME = re.compile(r"kernels-[\w-]+-[0-9a-f]{16}\.(so|zip)")


def levels_of(target: str) -> tuple[str, ...]:
    """Return the instruction-set levels that a `--target` stands for."""
    if target == "cpu":
        return portable_levels()
    if target == "native":
        return runnable_levels()[:1]
    if target == PORTABLE or (capability_of(target) or 0) >= OLDEST:
        return (target,)
    if target in X86_LEVELS and runnable_levels()[-1] in X86_LEVELS:
        return (target,)
    raise InvalidArgumentError(
        f"--target: the value is {target!r}, but must be cpu, native, cuda, or a chip "
        "from sm_80 on, as in cuda:sm_90."
    )


def plan(
    operators: Sequence[Declared[...]],
    targets: Sequence[str] = ("cpu",),
    dtypes: Sequence[str] = DEFAULT_TYPES,
    extra: Mapping[str, Sequence[str]] | None = None,
    settings: Mapping[str, Sequence[Any]] | None = None,
) -> list[Job]:
    """Return the kernels that a bundle needs. `extra` and `settings` are as for `variants`."""
    levels = dict.fromkeys(level for target in targets for level in levels_of(target))
    operators = list(dict.fromkeys(operators))
    names = [operator.__name__ for operator in operators]
    for name in (name for name in names if name.startswith("_") or names.count(name) > 1):
        raise InvalidArgumentError(
            f"{name}: in a bundle, each operator needs a name of its own that does not start with "
            "an underscore. Rename its function."
        )
    return [
        Job(operator._source(variant, waits=not level.startswith(PORTABLE)), variant, level)
        for operator in operators
        for dtype in dict.fromkeys(dtypes)
        for variant in _possible(
            operator, variants(operator._signature, dtype, extra or {}, settings or {})
        )
        for level in levels
    ]


def _possible(operator: Declared[...], wanted: Sequence[Variant]) -> list[Variant]:
    """Leave out the options that a user's body refuses, and the gradients that it lacks."""

    def failure(variant: Variant) -> Error | None:
        try:
            operator._source(variant, waits=True)
        except (InvalidArgumentError, NoGradientError) as error:
            return error
        return None

    found = []
    for variant in wanted:
        gradients = [g for g in variant.gradients if not failure(replace(variant, gradients=(g,)))]
        if gradients or not (variant.gradients or failure(variant)):
            found.append(replace(variant, gradients=tuple(gradients)))
    if not found and (error := failure(wanted[0])):
        raise error
    return found


def build(
    jobs: Sequence[Job], folder: Path, done: Callable[[Job], None] = lambda job: None
) -> Manifest:
    """Compile the jobs into a bundle. One that is in `folder` stays whole until the new one is."""
    try:
        _check_destination(folder)
        with tempfile.TemporaryDirectory(prefix="tvmops-") as name:
            compile_all(jobs, Path(name), done)
            folder.mkdir(parents=True, exist_ok=True)
            levels = dict.fromkeys(job.level for job in jobs)
            modules = tuple(_link(jobs, level, Path(name), folder) for level in levels)
        entries = tuple(
            Entry(signature, {j.symbol: j.served for j in jobs if j.name == signature.name})
            for signature in dict.fromkeys(job.operator._signature for job in jobs)
        )
        toolkit = f" with CUDA {nvcc.release()}" if any(job.is_cuda for job in jobs) else ""
        result = Manifest(f"tvmops {VERSION}{toolkit}", modules, entries)
        write_atomically(folder / manifest.FILE_NAME, result.to_json().encode())
        for path in folder.iterdir():
            if _MODULE_NAME.fullmatch(path.name) and path.name not in {m.file for m in modules}:
                path.unlink()
    except OSError as error:
        raise InvalidArgumentError(
            f"{folder}: the bundle cannot be written ({error.strerror})."
        ) from None
    return result


def _check_destination(folder: Path) -> None:
    """Fail before the long compile, and never replace another program's manifest."""
    with tempfile.TemporaryFile(
        dir=next(p for p in (folder, *folder.absolute().parents) if p.exists())
    ):
        pass
    path = folder / manifest.FILE_NAME
    has_modules = any(_MODULE_NAME.fullmatch(p.name) for p in folder.glob("kernels-*"))
    if path.exists() and not has_modules and b'"built_by": "tvmops' not in path.read_bytes():
        raise InvalidArgumentError(
            f"{path}: this is not a bundle's manifest, and building would replace it. "
            "Choose another folder."
        )


def _link(jobs: Sequence[Job], level: str, work: Path, folder: Path) -> Module:
    jobs = [job for job in jobs if job.level == level]
    library = work / ("module.zip" if jobs[0].is_cuda else "module.so")
    link(str(folder), jobs, work, library)
    data = library.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    # The system loads a path only once in a process, so new code needs a new name.
    module = Module(
        level, f"kernels-{level.replace(':', '-')}-{digest[:16]}{library.suffix}", digest
    )
    write_atomically(folder / module.file, data)
    return module
