"""Links compiled kernels into one library, with entries for C and TVM that check their calls."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from tvmops.codegen import nvcc, toolchain
from tvmops.codegen.export.interface import COMMON, Entry, header
from tvmops.codegen.export.tables import Tables
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.cuda.kernel import BINARY

FILL = Path(__file__).with_name("fill.cu")


def include_folder() -> Path:
    """Return where DLPack's and tvm-ffi's headers are."""
    return Path(
        str(importlib.metadata.distribution("apache-tvm-ffi").locate_file("tvm_ffi/include"))
    )


def link(subject: str, entries: Sequence[Entry], folder: Path, library: Path) -> None:
    """The jobs' object files are in `folder`."""
    (folder / "interface.h").write_text(header(entries), "utf-8")
    (source := folder / "export.c").write_text(_source(subject, entries, folder))
    names = [f"tvmops_{name}" for name in (*COMMON, "thread_1", "thread_count_1")]
    names += [f"{prefix}_{entry.name}" for entry in entries for prefix in ("tvmops", "__tvm_ffi")]
    (script := folder / "exported.map").write_text(f"{{ global: {'; '.join(names)}; local: *; }};")
    objects = [job.object_file(folder) for e in entries for job, _ in e.kernels if not job.is_cuda]
    flags = [f"-I{place}" for place in (folder, FILL.parent, include_folder())]
    # The library stays loaded, since the C library keeps its handlers of forks.
    flags += ["-O2", "-Xlinker", f"--version-script={script}", "-Wl,-z,nodelete"]
    files = [source, toolchain.CPU_LAUNCHER, *objects]
    toolchain.link(subject, files, library, *flags, portable=True)


def _source(subject: str, entries: Sequence[Entry], folder: Path) -> str:
    jobs = [job for entry in entries for job, _ in entry.kernels]
    levels = sorted({job.level for job in jobs}, key=lambda n: (not n.startswith(PORTABLE), n))[
        ::-1
    ]
    tables, code, fills = Tables(levels), {}, {}

    def embedded(binary: bytes, kernels: Sequence[str]) -> str:
        (file := folder / f"{len(tables.lines)}{BINARY}").write_bytes(binary)
        return tables.device_code(file.name, kernels)

    for job in jobs:
        if not job.is_cuda:
            tables.lines.append(f"void {job.symbol}(void);")
            continue
        tables.lines.append(job.launcher(folder))
        code[job] = embedded(job.cuda_file(folder, BINARY), job.launches(folder).kernels)
    for level in (level for level in levels if level.startswith(PORTABLE)):
        fills[level] = embedded(nvcc.machine_code(subject, FILL.read_text(), level), ["fill"])
    tables.add_targets(fills)
    for entry in entries:
        tables.add_entry(entry, code)
    start = "#define _GNU_SOURCE", '#include "interface.h"', '#include "entries.h"'
    return "\n".join([*start, *tables.lines, ""])
