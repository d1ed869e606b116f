"""Each way to install tvmops, tried in a new environment and from another folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from old_files import BUNDLE, runs_here

ROOT = Path(__file__).parents[1]
SOURCES = ("tvmops", "schedules", "tuning_logs")
FOUND_LOGS = """
import json, tvmops
from tvmops.artifacts import logs
records = [record for path in logs.SHIPPED.glob("*/*.jsonl") for record in logs.read(path)]
print(json.dumps([tvmops.__file__, len(records)]))
"""


def run(*words, folder, **variables):
    """Run a command as a new user would, with none of this run's settings, and return its text."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "TVMOPS_"))}
    own = {"XDG_CACHE_HOME": str(folder / "cache"), "XDG_DATA_HOME": str(folder / "data")}
    done = subprocess.run(
        words, cwd=folder, env=inherited | own | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", code, folder=source)
    (made,) = source.glob("dist/*")
    return made


@pytest.fixture
def clone(tmp_path):
    """The files that a package is made from, with the links among them."""
    clone, ignore = tmp_path / "clone", shutil.ignore_patterns("__pycache__")
    for name in *SOURCES, "deploy":
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, clone)
    return clone


def wheel_of(clone):
    """Return the wheel that is built from the source distribution."""
    with tarfile.open(build("sdist", clone)) as archive:
        archive.extractall(clone.parent / "unpacked", filter="data")
    return build("wheel", *clone.parent.glob("unpacked/*"))


def url_of(clone):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for words in ("init",), ("add", "."), (*author, "commit", "--message=All"):
        run("git", *words, folder=clone)
    return f"git+{clone.as_uri()}"


def use(environment, folder):
    """Run the README's first example, `build` and `check`, and find the shipped records."""
    python, command = environment / "bin/python", environment / "bin/tvmops"
    folder.mkdir()
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    run(python, "-c", example, folder=folder)
    assert list(folder.glob("cache/tvmops/*.so"))
    small = ("scale", "--target", "native", "--dtype", "float32")
    run(command, "build", *small, "-o", "kernels", folder=folder)
    assert "1 of 1 checks passed" in run(command, "check", "--bundle", "kernels", folder=folder)
    file, records = json.loads(run(python, "-W", "error", "-c", FOUND_LOGS, folder=folder))
    assert Path(file).is_relative_to(environment)
    shipped = [path.read_text() for path in ROOT.glob("tuning_logs/*/*.jsonl")]
    assert records == "".join(shipped).count("\n") > 0


def test_the_wheel_is_whole_and_works(clone, tmp_path):
    sources = {
        "tvmops/" + str(path.relative_to(clone)).removeprefix("tvmops/")
        for name in SOURCES
        for path in (clone / name).rglob("*")
        if path.is_file() and path.suffix != ".md"
    }
    wheel = wheel_of(clone)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == sources and "tvmops/py.typed" in packed

    # To save a download, the dependencies are this environment's. Its own tvmops comes later.
    venv.create(environment := tmp_path / "environment")
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin/python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, folder=tmp_path)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    use(environment, tmp_path / "elsewhere")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "package",
    [wheel_of, lambda clone: build("sdist", clone), url_of],
    ids=["wheel", "sdist", "git"],
)
def test_a_clean_install(package, clone, tmp_path):
    venv.create(environment := tmp_path / "environment", with_pip=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", package(clone)], check=True)
    shutil.rmtree(clone)
    use(environment, tmp_path / "elsewhere")
    assert "4 of 4 checks passed" in run(
        environment / "bin/tvmops", "check", "scale", folder=tmp_path / "elsewhere"
    )


def test_the_runtimes_package_is_the_same_without_the_compiler():
    whole, runtime = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "deploy")
    )
    needed = [n for n in whole["project"]["dependencies"] if not re.match("apache-tvm|tornado", n)]
    assert runtime["project"]["dependencies"] == needed
    assert runtime["tool"]["setuptools"] == whole["tool"]["setuptools"]


@pytest.mark.thorough
@runs_here
def test_a_bundle_host_installed_as_the_docs_say(clone, tmp_path):
    venv.create(environment := tmp_path / "environment", with_pip=True)
    (line,) = re.findall(r"pip install \./deploy", (ROOT / "docs/deploying.md").read_text())
    script = f". {environment}/bin/activate && {line} && pip check"
    subprocess.run(script, shell=True, cwd=clone, check=True)
    shutil.rmtree(clone)
    assert not list(environment.glob("lib/*/site-packages/*tvm_ffi*"))
    words = (environment / "bin/tvmops", "check", "--bundle", BUNDLE, "picked")
    assert "1 of 1 checks passed" in run(*words, folder=tmp_path, PATH=str(environment / "bin"))
