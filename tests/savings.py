"""Compiling is most of what the tests cost. These keep a run from compiling anything twice."""

import re
import shutil
import subprocess

import filelock

from tvmops.artifacts.atomic import write_atomically
from tvmops.check import emulator
from tvmops.codegen.compilers import check_tools, compile_all
from tvmops.codegen.jobs import Traced


def compile_once(store, jobs, folder, done=lambda job: None):
    """Be `compile_all`, but let the cache and all bundles share the object files in `store`."""

    def kept(job):
        structure = job.operator.digest if isinstance(job.operator, Traced) else "built-in"
        return store / f"{structure}.{job.object_file(folder).name}"

    def keep(job):
        write_atomically(kept(job), job.object_file(folder).read_bytes())
        done(job)

    check_tools(jobs)
    new = [job for job in jobs if not kept(job).exists()]
    for job in (job for job in jobs if job not in new):
        shutil.copy(kept(job), job.object_file(folder))
        done(job)
    if new:
        compile_all(new, folder, keep)


def precompile_headers(folder):
    """Parse the system's headers once for all emulated kernels, which halves a small one's build.

    With `folder` in CPLUS_INCLUDE_PATH, g++ reads the result in place of a file's first header,
    provided that the flags are the same. If not, it is sent on to the real header.
    """
    headers = re.findall(r"#include <(.*)>", emulator.HEADER)
    result = folder / f"{headers[0]}.gch"
    with filelock.FileLock(folder / "lock"):
        if shutil.which("g++") and not result.exists():
            result.with_suffix("").write_text(f"#include_next <{headers[0]}>\n")
            source = folder / "all.h"
            source.write_text("".join(f"#include <{header}>\n" for header in headers))
            flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-fcf-protection=none", "-fPIC"]
            subprocess.run(["g++", *flags, "-xc++-header", source, "-o", result], check=True)
