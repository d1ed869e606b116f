"""Builds a bundle: chooses its variants, compiles them for each target, and writes the folder."""

import hashlib
import itertools
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tvmops.compiler import nvcc
from tvmops.compiler.cache import write_atomically
from tvmops.compiler.declaration import Declared
from tvmops.compiler.jobs import Job, compile_all, link
from tvmops.errors import InvalidArgumentError
from tvmops.runtime import manifest
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, capability_of
from tvmops.runtime.dtypes import INDEX, compute_type
from tvmops.runtime.manifest import Entry, Manifest, Module
from tvmops.runtime.processor import X86_LEVELS, portable_levels, runnable_levels
from tvmops.runtime.signature import Signature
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


def variants(signature: Signature, dtype: str, extra: Mapping[str, Sequence[str]]) -> list[Variant]:
    """Return variants that serve every call on `dtype`, and on the `extra` types of other inputs.

    Only the plainest calls get kernels without the per-class tables. Others pass neutral ones.
    """
    real, choices = compute_type(dtype), []
    for spec in signature.inputs[1:]:
        if not spec.neutral:
            kinds = {"int": [INDEX], "float": [dtype, real], "labels": [INDEX, dtype, real]}[
                spec.kind
            ]
            choices.append(
                [(spec.name, t) for t in dict.fromkeys([*kinds, *extra.get(spec.name, ())])]
            )
    tables = tuple((spec.name, real) for spec in signature.inputs if spec.neutral)
    switches = [option.name for option in signature.options if option.default is None]
    subsets = [c for n in range(len(switches) + 1) for c in itertools.combinations(switches, n)]
    differentiable = {spec.name for spec in signature.inputs if spec.differentiable}
    found = []
    for others in itertools.product(*choices):
        types = ((signature.inputs[0].name, dtype), *others)
        gradients = tuple(name for name, t in types if name in differentiable and t != INDEX)
        for wanted in ((), gradients):
            found.append(Variant(types, (), wanted))
            found += [Variant(types + tables, given, wanted) for given in subsets]
    return list(dict.fromkeys(found))


def plan(
    operators: Sequence[Declared[...]],
    targets: Sequence[str] = ("cpu",),
    dtypes: Sequence[str] = DEFAULT_TYPES,
    extra: Mapping[str, Sequence[str]] | None = None,
) -> list[Job]:
    """Return the kernels that a bundle needs."""
    levels = dict.fromkeys(level for target in targets for level in levels_of(target))
    return [
        Job(operator, variant, level)
        for operator in dict.fromkeys(operators)
        for dtype in dict.fromkeys(dtypes)
        for variant in variants(operator._signature, dtype, extra or {})
        for level in levels
    ]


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
            Entry(op._signature, {job.symbol: job.variant for job in jobs if job.operator is op})
            for op in dict.fromkeys(job.operator for job in jobs)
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
