"""Compiles kernels into a bundle."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tvmops.artifacts import bundle_folder
from tvmops.codegen import nvcc
from tvmops.codegen.compilers import compile_all
from tvmops.codegen.jobs import Job, Traced, link
from tvmops.codegen.toolchain import work_folder
from tvmops.runtime.manifest import Entry, Manifest, Module, Samples
from tvmops.runtime.variant import Variant
from tvmops.version import VERSION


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
    bundle_folder.check_destination(folder)  # Before the long compile.
    files: dict[str, bytes] = {}

    def add(stem: str, suffix: str, data: bytes) -> tuple[str, str]:
        files[name := bundle_folder.name_for(stem, suffix, data)] = data
        return name, hashlib.sha256(data).hexdigest()

    modules, entries = [], []
    with work_folder(str(folder)) as work:
        compile_all(jobs, work, done)
        for level in dict.fromkeys(job.level for job in jobs):
            own = [job for job in jobs if job.level == level]
            link(str(folder), own, work, linked := work / "module", portable=True)
            stem, suffix = f"kernels-{level.replace(':', '-')}", "zip" if own[0].is_cuda else "so"
            modules.append(Module(level, *add(stem, suffix, linked.read_bytes())))
    for name in dict.fromkeys(job.name for job in jobs):
        listed = Samples(*add("samples", "npz", samples[name])) if name in samples else None
        entries.append(_entry([job for job in jobs if job.name == name], origins.get(name), listed))
    toolkit = f" with CUDA {nvcc.release()}" if any(job.is_cuda for job in jobs) else ""
    result = Manifest(f"tvmops {VERSION}{toolkit}", tuple(modules), tuple(entries))
    bundle_folder.publish(folder, result, files)
    return result


def _entry(jobs: Sequence[Job], origin: str | None, samples: Samples | None) -> Entry:
    source = jobs[0].operator
    if isinstance(source, Traced):  # Without an origin, it would pass for a built-in of its name.
        origin = origin or f"FILE.py:{jobs[0].name}"
    kernels: dict[str, dict[str, Variant]] = {}
    for job in jobs:
        kernels.setdefault(job.path, {})[job.symbol] = job.served
    return Entry(source._signature, kernels.pop(""), origin, samples, kernels)
