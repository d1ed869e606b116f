import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import filelock
import pytest
from hypothesis import settings
from thorough import is_thorough

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run, with its workers and subprocesses, a cache and logs of its own."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["TVMOPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="tvmops-tests-")
        os.environ["TVMOPS_TUNING_LOGS"] = f"{folder}/tuning_logs"
        # There are more workers than cores, so a thread that spins takes another's time.
        os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    for item in items:
        if is_thorough(item.nodeid):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def _compile_cheaply():
    from savings import compile_once, precompile_headers

    from tvmops.artifacts import bundles, cache, exports
    from tvmops.codegen.toolchain import import_tvm

    import_tvm()  # A compile then needs no helper process, which saves its start each time.
    (store := Path(os.environ["TVMOPS_CACHE_DIR"]) / "store").mkdir(exist_ok=True)
    precompile_headers(store)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPLUS_INCLUDE_PATH", str(store), prepend=os.pathsep)
        for module in bundles, cache, exports:
            patch.setattr(module, "compile_all", functools.partial(compile_once, store))
        yield


def built(name, *arguments):
    """Return a bundle that the command builds once for the whole run."""
    from tvmops.cli import app

    folder = Path(os.environ["TVMOPS_CACHE_DIR"]) / name
    with filelock.FileLock(folder.with_suffix(".building")):
        if not (folder / "manifest.json").exists():
            assert not app(["build", "-o", str(folder), *arguments], standalone_mode=False)
    return folder


@pytest.fixture(scope="session")
def bundle_folder(request):
    """A default bundle of softmax cross-entropy. Copy it before changing it.

    Unless thorough tests run, only the level that `load` picks is whole. A lower one has the
    float32 kernels, and one that this processor cannot run has a single kernel.
    """
    from tvmops.frontend import bundling
    from tvmops.runtime.processor import runnable_levels

    def needed(*arguments, plan=bundling.plan):
        jobs = plan(*arguments)
        runnable = [level for level in runnable_levels() if any(j.level == level for j in jobs)]
        return [
            job
            for job in jobs
            if job.level == runnable[0]
            or job.variant == jobs[0].variant
            or (job.level in runnable and job.variant.types[0][1] == "float32")
        ]

    with pytest.MonkeyPatch.context() as patch:
        if not any(item.get_closest_marker("thorough") for item in request.session.items):
            patch.setattr(bundling, "plan", needed)
        return built("bundle", "softmax_with_cross_entropy")


@pytest.fixture(scope="session")
def library_folder():
    """A bundle of the other built-in and example operators, in float32, for this processor."""
    from operators import EVERY

    others = [name for name in EVERY if name != "softmax_with_cross_entropy"]
    return built("library", *others, "--target", "native", "--dtype", "float32")


@pytest.fixture(params=["cpu", "emulated cuda"])
def on_target(request):
    """Return a function that gives an operator as it runs on the CPU, or under emulation."""
    from tvmops.check.on_gpu import OnGpu

    return lambda op: op if request.param == "cpu" else OnGpu(op, _emulator())


@functools.cache
def _emulator():
    from tvmops.check.emulator import Emulator

    return Emulator()


@pytest.fixture
def command(monkeypatch, capsys):
    """Return a function that runs `tvmops`, and gives its status, output and errors."""
    from tvmops.cli import main

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tvmops", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
