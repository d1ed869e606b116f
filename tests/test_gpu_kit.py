"""The kit's scripts, on a kit whose wheel holds stand-ins for tvmops and pytest."""

import json
import os
import platform
import runpy
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from processes import is_running, wait_until

SCRIPTS = Path(__file__).parent.parent / "gpu_kit"
PACK = runpy.run_path(str(SCRIPTS / "pack.py"))
HOST = {"python": ".".join(platform.python_version_tuple()[:2]), "machine": platform.machine()}
POLITE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STAND_IN = """
import json, os, subprocess, sys, time
if sys.argv[1] == os.environ.get("FAIL"):
    sys.exit("it broke")
if sys.argv[1] == os.environ.get("HANG"):
    print("half way")
    # A child in a session of its own, its child, and an orphan. They ignore SIGTERM.
    script = "trap '' TERM; (/bin/sleep 60 & echo $!); /bin/sleep 60 & echo $! $$; wait"
    shell = subprocess.Popen(script, shell=True, start_new_session=True, stdout=subprocess.PIPE)
    with open("started", "wb") as file:
        file.write(shell.stdout.readline() + shell.stdout.readline() + b"%d." % os.getpid())
    time.sleep(60)
print(json.dumps({"arguments": sys.argv[1:], "device": os.environ["TVMOPS_TEST_DEVICE"]}))
"""


@pytest.fixture
def kit(tmp_path):
    PACK["copy_scripts"](tmp_path)
    (tmp_path / "kit.json").write_text(json.dumps(HOST))
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/stand_in.whl", "w") as wheel:
        wheel.writestr("tvmops.py", STAND_IN)
        wheel.writestr("pytest.py", STAND_IN)
    return tmp_path


def start(kit, *arguments, **environment):
    places = dict.fromkeys(("PATH", "CUDA_HOME", "TMPDIR"), str(kit))
    return subprocess.Popen(
        [sys.executable, "-S", "run.py", *arguments],
        cwd=kit,
        env=os.environ | places | environment,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in POLITE],
    )


def read_report(kit):
    report = json.loads((kit / "report.json").read_text())
    return report, {step["name"]: step for step in report["steps"]}


def run(kit, *arguments, **environment):
    status = start(kit, *arguments, **environment).wait(100)
    report, steps = read_report(kit)
    assert report["finished"] and status == (0 if report["passed"] else 1)
    return report["passed"], steps


def hung_processes(kit):
    wait_until(lambda: (kit / "started").exists() and (kit / "started").read_text().endswith("."))
    found = [int(word) for word in (kit / "started").read_text().rstrip(".").split()]
    assert len(found) == 4
    return found


def named(steps, status):
    return [name for name, step in steps.items() if step["status"] == status]


def test_each_step_is_recorded(kit):
    passed, steps = run(kit, "--device", "cpu", "--shape", "6x7", "--skip", "info")
    assert passed and named(steps, "passed") == ["install", "tests", "bench", "check"]
    assert all(step["seconds"] >= 0 for step in steps.values())
    assert {"cpu", "--shape=6x7"} <= set(steps["bench"]["result"]["arguments"])
    assert steps["tests"]["result"]["device"] == "cpu"


def test_steps_can_be_chosen(kit):
    passed, steps = run(kit, "--only", "bench", "--only", "check")
    assert passed and named(steps, "passed") == ["install", "bench", "check"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [*POLITE, signal.SIGKILL])
def test_a_killed_run_leaves_a_report_and_no_process(kit, number, send):
    process = start(kit, HANG="bench")
    started = hung_processes(kit)
    assert all(map(is_running, started))
    send(process.pid, number)
    assert process.wait(30)
    wait_until(lambda: not any(map(is_running, started)))
    report, steps = read_report(kit)
    assert not report["finished"] and not report["passed"]
    assert named(steps, "passed") == ["install", "info", "tests"]
    assert steps["check"]["status"] == "pending"
    if number == signal.SIGKILL:
        assert steps["bench"]["status"] == "running"
    else:
        assert steps["bench"]["status"] == "stopped" and "half way" in steps["bench"]["output"]
        assert number.name in steps["bench"]["output"] and not list(kit.glob("tvmops-kit-*"))


def test_a_run_ends_within_its_budget_and_names_the_rest(kit, capfd):
    assert start(kit, "--budget", "3", HANG="info").wait(50) == 1
    assert not any(map(is_running, hung_processes(kit)))
    report, steps = read_report(kit)
    assert not report["finished"] and named(steps, "stopped") == ["info"]
    assert "--only info --only tests --only bench --only check\n" in capfd.readouterr().out


@pytest.mark.parametrize("report", ["absent/report.json", "pipe"])
def test_a_report_that_cannot_be_written_is_refused_at_once(kit, capfd, report):
    os.mkfifo(kit / "pipe")
    assert start(kit, "--report", report, HANG="info").wait(50)
    assert "cannot be written" in capfd.readouterr().err and not (kit / "started").exists()


def test_a_failed_or_hung_step_does_not_stop_the_others(kit):
    passed, steps = run(kit, "--timeout", "3", FAIL="info", HANG="check")
    assert not passed and named(steps, "failed") == ["info", "check"]
    assert "it broke" in steps["info"]["output"] and "Stopped" in steps["check"]["output"]
    assert "cuda" in steps["bench"]["result"]["arguments"]
    assert not any(map(is_running, hung_processes(kit)))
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


def test_the_prebuilt_steps_come_early_and_tuning_logs_go_beside_the_report(kit):
    for folder in "prebuilt", "benchmarks":
        (kit / folder).mkdir()
    for name in "tensor_cores", "gallery", "prebuilt", "training":
        (kit / f"benchmarks/{name}.py").write_text(STAND_IN)
    (kit / "torch.py").touch()
    passed, steps = run(kit)
    assert passed and named(steps, "passed")[2:7] == [
        "tensor_cores",
        "tests",
        "bench",
        "tune",
        "gallery",
    ]
    assert steps["tune"]["result"]["arguments"][-1] == str(kit / "tuning_logs")
    assert str(kit / "prebuilt/bundle") in steps["gallery"]["result"]["arguments"]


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


def test_every_timed_declaration_gives_its_inputs_without_tvm(command, tmp_path):
    names = "routing.py:embedding_bag", "routing.py:message_passing", "norms.py:dropout_add_norm"
    indexed = (f"{SCRIPTS.parent}/examples/gallery/{name}" for name in names)
    assert not command("build", *indexed, "-o", tmp_path, "--target=native", "--dtype=float32")[0]
    code = """
import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
import gallery_sizes, tile_work
gallery_sizes.without_tvm()
operators = [entry.operator for entry in tile_work.WORK.values()]
for entry, (shape, others) in gallery_sizes.SIZES.items():
    operators.append(gallery_sizes.operator_of(entry))
    assert gallery_sizes.inputs_of(operators[-1], shape, others, bundle=sys.argv[1])
assert all(entry.inputs() for entry in tile_work.WORK.values())
assert all("torch" in operator._parts for operator in operators)
"""
    subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=SCRIPTS.with_name("benchmarks"), check=True
    )
