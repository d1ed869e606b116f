"""Compiles kernels into one shared library and its header."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tvmops.artifacts.atomic import write_atomically
from tvmops.codegen import export
from tvmops.codegen.compilers import compile_all
from tvmops.codegen.export import interface
from tvmops.codegen.jobs import Job
from tvmops.codegen.toolchain import work_folder
from tvmops.errors import InvalidArgumentError, UnavailableError


def build(
    jobs: Sequence[Job], library: Path, done: Callable[[Job], None] = lambda job: None
) -> list[interface.Entry]:
    """Write the library, and its header beside it. Each stays whole until the new one is."""
    check_destination(library)
    interface.check_names(list(dict.fromkeys(job.name for job in jobs)))
    jobs = [replace(job, beside_other_levels=True) for job in jobs]
    entries = interface.entries(jobs)
    with work_folder(str(library)) as work:
        compile_all(jobs, work, done)
        export.link(str(library), entries, work, linked := work / "export.so")
        code = linked.read_bytes()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(library, code, 0o777)
        write_atomically(library.with_suffix(".h"), interface.header(entries).encode())
    except OSError as error:
        raise UnavailableError(f"{library}: it cannot be written ({error.strerror}).") from None
    return entries


def check_destination(library: Path) -> None:
    if library.suffix != ".so":
        raise InvalidArgumentError(f"--output: the value is '{library}', but must end in .so.")
    header, folder = library.with_suffix(".h"), library.absolute().parent
    try:
        for path in (path for path in (library, header) if path.exists() and not path.is_file()):
            raise InvalidArgumentError(f"{path}: this exists, and is not a file.")
        if header.exists() and not header.read_text("utf-8-sig", "replace").startswith(
            interface.FIRST_LINE
        ):
            raise InvalidArgumentError(
                f"{header}: `tvmops export` did not write this file, so it will not replace it. "
                "Move it, or give the library another name."
            )
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
    except OSError as error:
        raise UnavailableError(f"{library}: it cannot be written ({error.strerror}).") from None
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UnavailableError(f"{library}: {nearest} is not a folder that you can write to.")
