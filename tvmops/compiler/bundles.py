"""Builds a bundle: chooses its variants, compiles them for each target, and writes the folder."""

import hashlib
import itertools
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmops.compiler import nvcc
from tvmops.compiler.cache import write_atomically
from tvmops.compiler.compilers import compile_all
from tvmops.compiler.declaration import Declared, UserOperator
from tvmops.compiler.jobs import Job, Traced, link
from tvmops.compiler.variants import variants
from tvmops.errors import Error, InvalidArgumentError, NoGradientError
from tvmops.runtime import manifest
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, capability_of
from tvmops.runtime.manifest import Entry, Manifest, Module, Samples
from tvmops.runtime.processor import X86_LEVELS, portable_levels, runnable_levels
from tvmops.runtime.variant import Variant
from tvmops.tune import logs, lookup
from tvmops.version import VERSION

DEFAULT_TYPES = ("float32", "bfloat16")
_MODULE_NAME = re.compile(r"kernels-[\w-]+-[0-9a-f]{16}\.(so|zip)")
_SAMPLES_NAME = re.compile(r"samples-[0-9a-f]{16}\.npz")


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
    jobs = [
        Job(operator._source(variant, waits=not level.startswith(PORTABLE)), variant, level)
        for operator in operators
        for dtype in dict.fromkeys(dtypes)
        for variant in possible(
            operator, variants(operator._signature, dtype, extra or {}, settings or {})
        )
        for level in levels
    ]
    for name, values in (settings or {}).items():
        for value in values:
            _check_included(operators, jobs, name, value)
    return jobs


def tuned(
    operators: Sequence[Declared[...]], planned: Sequence[Job], folders: Sequence[Path]
) -> list[Job]:
    """Return a kernel for each tuning record that calls of the planned ones would use."""
    jobs = []
    for operator, level in itertools.product(operators, dict.fromkeys(j.level for j in planned)):
        name, signature = operator.__name__, operator._signature
        held = [job.variant for job in planned if job.name == name]
        is_cuda = level.startswith(PORTABLE)
        # Any CUDA module may be the one that a chip loads, so each gets every chip's records.
        for target in logs.chips(folders) if is_cuda else [level]:
            for record in lookup.in_use(name, operator._identity, target, folders):
                variant = record.subject.variant
                if any(other.serves(variant, signature) for other in held):
                    source = operator._source(variant, waits=not is_cuda)
                    jobs.append(Job(source, replace(variant, tuning=record.tuning), level))
    return jobs


def _check_included(
    operators: Sequence[Declared[...]], jobs: Sequence[Job], name: str, value: Any
) -> None:
    """Raise the body's own error if it refuses a string that was asked for."""
    if isinstance(value, str) and not any((name, value) in job.variant.choices for job in jobs):
        for operator in operators:
            signature = operator._signature
            if any(option.name == name and option.kind == "str" for option in signature.options):
                own = next(job.variant for job in jobs if job.name == signature.name)
                choices = tuple((dict(own.choices) | {name: value}).items())
                possible(operator, [replace(own, choices=choices)])


def origin(operator: Declared[...]) -> str | None:
    """Return the name by which a command finds a user's operator."""
    if not isinstance(operator, UserOperator):
        return None
    if operator._found_by:
        return operator._found_by[1][0]
    return f"{operator._parts['body'].__code__.co_filename}:{operator.__name__}"


def possible(operator: Declared[...], wanted: Sequence[Variant]) -> list[Variant]:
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
    jobs: Sequence[Job],
    folder: Path,
    done: Callable[[Job], None] = lambda job: None,
    origins: Mapping[str, str | None] | None = None,
    samples: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Compile the jobs into a bundle. One that is in `folder` stays whole until the new one is.

    `origins` and `samples` are those of users' operators, by name.
    """
    origins, samples = origins or {}, samples or {}
    try:
        _check_destination(folder)
        with tempfile.TemporaryDirectory(prefix="tvmops-") as name:
            compile_all(jobs, Path(name), done)
            folder.mkdir(parents=True, exist_ok=True)
            levels = dict.fromkeys(job.level for job in jobs)
            modules = tuple(_link(jobs, level, Path(name), folder) for level in levels)
        entries = tuple(
            _entry(
                [j for j in jobs if j.name == name], origins.get(name), samples.get(name), folder
            )
            for name in dict.fromkeys(job.name for job in jobs)
        )
        toolkit = f" with CUDA {nvcc.release()}" if any(job.is_cuda for job in jobs) else ""
        result = Manifest(f"tvmops {VERSION}{toolkit}", modules, entries)
        write_atomically(folder / manifest.FILE_NAME, result.to_json().encode())
        listed = {m.file for m in modules} | {e.samples.file for e in entries if e.samples}
        for path in folder.iterdir():
            ours = _MODULE_NAME.fullmatch(path.name) or _SAMPLES_NAME.fullmatch(path.name)
            if ours and path.name not in listed:
                path.unlink()
    except OSError as error:
        raise InvalidArgumentError(
            f"{folder}: the bundle cannot be written ({error.strerror})."
        ) from None
    return result


def _entry(jobs: Sequence[Job], origin: str | None, samples: bytes | None, folder: Path) -> Entry:
    source, listed = jobs[0].operator, None
    if isinstance(source, Traced):  # Without an origin, it would pass for a built-in of its name.
        origin = origin or f"FILE.py:{jobs[0].name}"
    if samples is not None:
        digest = hashlib.sha256(samples).hexdigest()
        listed = Samples(f"samples-{digest[:16]}.npz", digest)
        write_atomically(folder / listed.file, samples)
    return Entry(source._signature, {job.symbol: job.served for job in jobs}, origin, listed)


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
