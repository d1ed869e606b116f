import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run, with its workers and subprocesses, one cache of its own."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["TVMOPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="tvmops-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session", autouse=True)
def _compile_in_process():
    """With TVM imported, a compile needs no helper process, which saves its start each time."""
    from tvmops.compiler.toolchain import import_tvm

    import_tvm()


@pytest.fixture(scope="session")
def bundle_folder():
    """A default bundle, built once by the command. Copy it before changing it."""
    folder = Path(os.environ["TVMOPS_CACHE_DIR"]) / "bundle"
    with filelock.FileLock(folder.with_suffix(".building")):
        if not (folder / "manifest.json").exists():
            subprocess.run([sys.executable, "-m", "tvmops", "build", "-o", folder], check=True)
    return folder
