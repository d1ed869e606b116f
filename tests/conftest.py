import os
import shutil
import subprocess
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
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    for item in items:
        if is_thorough(item.nodeid):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def _compile_in_process():
    """With TVM imported, a compile needs no helper process, which saves its start each time."""
    from tvmops.compiler.toolchain import import_tvm

    import_tvm()


def built(name, *arguments):
    """Return a bundle that the command builds once for the whole run."""
    folder = Path(os.environ["TVMOPS_CACHE_DIR"]) / name
    with filelock.FileLock(folder.with_suffix(".building")):
        if not (folder / "manifest.json").exists():
            command = [sys.executable, "-m", "tvmops", "build", "-o", folder, *arguments]
            subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="session")
def bundle_folder():
    """A default bundle of softmax cross-entropy. Copy it before changing it."""
    return built("bundle", "softmax_with_cross_entropy")


@pytest.fixture(scope="session")
def library_folder():
    """A bundle of the other built-in and example operators, in float32, for this processor."""
    from operators import EVERY

    others = [name for name in EVERY if name != "softmax_with_cross_entropy"]
    return built("library", *others, "--target", "native", "--dtype", "float32")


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
