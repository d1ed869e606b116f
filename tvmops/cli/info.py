"""`tvmops info`."""

import platform
import shlex
from typing import Any

from tvmops.cli import selection
from tvmops.cli.output import print_json
from tvmops.compiler import cache, nvcc, toolchain
from tvmops.errors import UnavailableError
from tvmops.runtime import threads
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import GpuError
from tvmops.runtime.processor import model_name, runnable_levels
from tvmops.version import VERSION

_PACKAGES = ("numpy", "apache-tvm", "apache-tvm-ffi", "torch", "jax", "matplotlib")
_USES = {
    "torch": "a peer in `tvmops bench`",
    "jax": "a peer in `tvmops bench`",
    "matplotlib": "`tvmops bench --plot`",
}


def info(as_json: selection.AsJson = False) -> None:
    """Print versions, the processor, GPUs, threads, the cache, and what is missing."""
    versions = {"tvmops": VERSION, "python": platform.python_version()}
    found = {package: toolchain.installed_version(package) for package in _PACKAGES}
    missing = [
        f"{p} is not installed. It is needed only for {use}."
        for p, use in _USES.items()
        if not found[p]
    ]
    for needed in (toolchain.check_tvm, toolchain.check_c_compiler, nvcc.check):
        try:
            needed("tvmops")
        except UnavailableError as error:
            missing.append(str(error))
    try:
        gpus = [f"{gpu.name} ({gpu.target})" for gpu in map(driver.gpu, range(driver.count()))]
    except GpuError as error:
        gpus = []
        missing.insert(0, f"There is no GPU to use: {error}.")
    modules, compiler = cache.modules(), toolchain.c_compiler()
    size = sum(path.stat().st_size for path in modules)
    report: dict[str, Any] = {
        "versions": versions | found,
        "processor": {
            "model": model_name(),
            "levels": runnable_levels(),
            "cores": threads.usable_cores(),
        },
        "threads": {"count": threads.get_num_threads(), "openmp": threads.openmp() is not None},
        "gpus": gpus,
        "nvcc": nvcc.find(),
        "c_compiler": compiler and shlex.join(compiler),
        "cache": {
            "folder": str(cache.folder()),
            "modules": len(modules),
            "bytes": size,
        },
        "missing": missing,
    }
    if as_json:
        print_json(report)
        return
    pool = (
        "OpenMP's pool"
        if report["threads"]["openmp"]
        else "started for each call (libgomp was not found)"
    )
    lines = {name: version or "not installed" for name, version in report["versions"].items()} | {
        "processor": f"{model_name()}, {runnable_levels()[0]}, {threads.usable_cores()} cores",
        "threads": f"{threads.get_num_threads()}, {pool}",
        "GPUs": ", ".join(gpus) or "none",
        "nvcc": report["nvcc"] or "not found",
        "C compiler": report["c_compiler"] or "not found",
        "cache": f"{cache.folder()}: {len(modules)} modules, {size / 1e6:.1f} MB",
        "missing": f"\n{'':16}".join(missing) or "nothing",
    }
    for name, text in lines.items():
        print(f"{name:16}{text}")
