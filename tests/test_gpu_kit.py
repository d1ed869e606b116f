"""The kit's scripts, on a kit whose wheel holds stand-ins for tvmops and pytest."""

import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent.parent / "gpu_kit"
PACK = runpy.run_path(str(SCRIPTS / "pack.py"))
HOST = {"python": ".".join(platform.python_version_tuple()[:2]), "machine": platform.machine()}
STAND_IN = """
import json, os, sys, time
if sys.argv[1] == os.environ.get("FAIL"):
    sys.exit("it broke")
if sys.argv[1] == os.environ.get("HANG"):
    time.sleep(60)
print(json.dumps({"arguments": sys.argv[1:], "device": os.environ["TVMOPS_TEST_DEVICE"]}))
"""


@pytest.fixture
def kit(tmp_path):
    shutil.copy(SCRIPTS / "run.py", tmp_path)
    (tmp_path / "kit.json").write_text(json.dumps(HOST))
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/stand_in.whl", "w") as wheel:
        wheel.writestr("tvmops.py", STAND_IN)
        wheel.writestr("pytest.py", STAND_IN)
    return tmp_path


def run(kit, *arguments, **environment):
    environment = os.environ | {"PATH": str(kit), "CUDA_HOME": str(kit)} | environment
    command = [sys.executable, "-S", "run.py", *arguments]
    status = subprocess.run(command, cwd=kit, env=environment).returncode
    report = json.loads((kit / "report.json").read_text())
    assert report["finished"] and status == (0 if report["passed"] else 1)
    return report["passed"], {step["name"]: step for step in report["steps"]}


def named(steps, status):
    return [name for name, step in steps.items() if step["status"] == status]


def test_each_step_is_recorded(kit):
    passed, steps = run(kit, "--device", "cpu", "--shape", "6x7", "--skip", "info")
    assert passed and named(steps, "passed") == ["install", "check", "tests", "bench"]
    assert all(step["seconds"] >= 0 for step in steps.values())
    assert {"cpu", "--shape=6x7"} <= set(steps["bench"]["result"]["arguments"])
    assert steps["tests"]["result"]["device"] == "cpu"


def test_a_failed_or_hung_step_does_not_stop_the_others(kit):
    passed, steps = run(kit, "--timeout", "3", FAIL="info", HANG="check")
    assert not passed and named(steps, "failed") == ["info", "check"]
    assert "it broke" in steps["info"]["output"] and "Stopped" in steps["check"]["output"]
    assert "cuda" in steps["bench"]["result"]["arguments"]
    assert "not found" in steps["memcheck"]["output"]


def test_the_sanitizer_runs_where_present(kit):
    (kit / "compute-sanitizer").write_text('#!/bin/sh\n[ "$2" = memcheck ]\n')
    (kit / "compute-sanitizer").chmod(0o755)
    passed, steps = run(kit)
    assert not passed and named(steps, "failed") == ["racecheck"]
    assert steps["memcheck"]["status"] == "passed"


def test_the_training_benchmark_runs_where_pytorch_is_installed(kit):
    PACK["copy_benchmark"](kit / "benchmarks")
    assert (kit / "benchmarks/training_worker.py").exists()
    (kit / "benchmarks/training.py").write_text(STAND_IN)
    _, steps = run(kit)
    assert steps["training"]["status"] == "skipped" and "PyTorch" in steps["training"]["output"]
    (kit / "torch.py").touch()
    passed, steps = run(kit)
    assert passed and {"cuda", str(kit / "bundle")} <= set(steps["training"]["result"]["arguments"])


def test_another_python_is_refused_with_the_remedy(kit):
    (kit / "kit.json").write_text(json.dumps(HOST | {"python": "3.99"}))
    passed, steps = run(kit)
    assert not passed and not named(steps, "passed")
    assert f"KIT_PYTHON={HOST['python']}" in steps["install"]["output"]


def test_the_wheels_leave_out_tvm():
    names = PACK["requirements"]()
    assert "pytest" in names and not any("tvm" in name for name in names)


def test_a_bundle_without_cuda_is_refused(bundle_folder, tmp_path):
    with pytest.raises(SystemExit, match="--target cuda"):
        PACK["copy_bundle"](bundle_folder, tmp_path / "bundle")


def test_an_archive_over_the_limit_is_not_kept(kit, tmp_path_factory, monkeypatch):
    output = tmp_path_factory.mktemp("dist") / "kit.tar.gz"
    size = PACK["archive"](kit, output)
    monkeypatch.setitem(PACK["archive"].__globals__, "LIMIT_MIB", size / 2)
    with pytest.raises(SystemExit, match="must be under"):
        PACK["archive"](kit, output)
    assert not output.exists()
