"""`tvmops info`: describes this installation, or a tracker's servers."""

import platform
import shlex
from typing import Annotated, Any

import typer

from tvmops.artifacts import cache_folder
from tvmops.cli import selection
from tvmops.cli.output import print_json, print_table
from tvmops.codegen import nvcc, toolchain
from tvmops.errors import UnavailableError
from tvmops.runtime import threads
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import GpuError
from tvmops.runtime.processor import model_name, runnable_levels
from tvmops.tune import directory
from tvmops.tune.addresses import tracker_address
from tvmops.version import VERSION

_PACKAGES = ("numpy", "apache-tvm", "apache-tvm-ffi", "torch", "jax", "matplotlib")
_USES = {
    "torch": "`tvmops.torch` and a peer in `tvmops bench`",
    "jax": "calls on its arrays and a peer in `tvmops bench`",
    "matplotlib": "`tvmops bench --plot`",
}


def info(
    tracker: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="List this tracker's servers instead.")
    ] = None,
    as_json: selection.AsJson = False,
) -> None:
    """Print versions, the processor, GPUs, threads, the cache, and what is missing."""
    if tracker is not None:
        _list_servers(tracker, as_json)
        return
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
        supported = driver.version()
    except GpuError as error:
        gpus, supported = [], None
        missing.insert(0, f"There is no GPU to use: {error}.")
    release = nvcc.release() if nvcc.find() else None
    modules, compiler = cache_folder.modules(), toolchain.c_compiler()
    size = sum(modules.values())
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
        "cuda": {"driver": supported, "nvcc": release},
        "c_compiler": compiler and shlex.join(compiler),
        "cache": {
            "folder": str(cache_folder.location()),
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
        else "started for each call (libgomp 9 or later was not found)"
    )
    lines = {name: version or "not installed" for name, version in report["versions"].items()} | {
        "processor": f"{model_name()}, {runnable_levels()[0]}, {threads.usable_cores()} cores",
        "threads": f"{threads.get_num_threads()}, {pool}",
        "GPUs": ", ".join(gpus) or "none",
        "driver": f"for CUDA {supported}" if supported else "none",
        "nvcc": f"{report['nvcc']}, CUDA {release}" if release else "not found",
        "C compiler": report["c_compiler"] or "not found",
        "cache": f"{cache_folder.location()}: {size / 1e6:.1f} MB, modules: {len(modules)}",
        "missing": f"\n{'':16}".join(missing) or "nothing",
    }
    for name, text in lines.items():
        print(f"{name:16}{text}")


def _list_servers(tracker: str, as_json: bool) -> None:
    address = tracker_address("info", tracker)
    listing = directory.listing("info", address)
    servers: list[dict[str, Any]] = [
        {
            "key": server.key,
            "address": str(server.address),
            "target": server.host and server.host.target,
            "hardware": server.host.hardware if server.host else {},
            "version": server.version,
        }
        for key in listing.free
        for server in listing.under(key)
    ]
    keys = {k: {"servers": len(listing.under(k)), "free": n} for k, n in listing.free.items()}
    if as_json:
        print_json({"tracker": str(address), "servers": servers, "keys": keys})
    elif not servers:
        print(f"The tracker at {address} has no servers. Start one with `tvmops serve`.")
    else:
        for server in servers:
            server["hardware"] = ", ".join(f"{k}: {v}" for k, v in server["hardware"].items())
        print_table(list(servers[0]), ([cell or "unknown" for cell in s.values()] for s in servers))
        for key, counts in keys.items():
            print(f"{key}: {counts['free']} of {counts['servers']} free")
