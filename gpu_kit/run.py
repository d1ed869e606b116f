"""Installs the kit offline, checks and times tvmops on this host, and writes one JSON report.

Run it with the Python that has the host's PyTorch or CuPy. It needs only the standard library.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
SANITIZERS = ("memcheck", "racecheck")
STEPS = ("info", "check", "tests", *SANITIZERS, "bench", "training")
TIMED = "softmax_with_cross_entropy"  # The others would make the benchmark thrice as long.
LINES_SHOWN = 8  # Of a failed step's output. The report has it all.

Record = dict[str, Any]


def install(site: Path) -> Record:
    """Unpack the wheels. This needs no pip or venv, and leaves the host's packages in view."""
    try:
        wanted = json.loads((KIT / "kit.json").read_text())
        python, machine = ".".join(platform.python_version_tuple()[:2]), platform.machine()
        if wanted != {"python": python, "machine": machine}:
            return _outcome(
                "failed",
                f"The kit is for Python {wanted['python']} on {wanted['machine']}, but this is "
                f"Python {python} on {machine}. Pack it with `make gpu-kit KIT_PYTHON={python}` "
                f"on an {machine} machine.",
            )
        wheels = sorted((KIT / "wheels").glob("*.whl"))
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        return _outcome("failed", f"The kit cannot be unpacked: {error}.")
    return _outcome("passed", "\n".join(wheel.name for wheel in wheels))


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def commands(args: argparse.Namespace) -> dict[str, list[str] | str]:
    """Return each step's command, or the reason why it is skipped."""
    tvmops = [sys.executable, "-m", "tvmops"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider"]
    where = ["--device", args.device, "--bundle", str(KIT / "bundle"), "--json"]
    work = [f"--shape={shape}" for shape in args.shape] + [f"--dtype={t}" for t in args.dtype]
    timed = [] if "all" in args.operator else args.operator or [TIMED]
    steps: dict[str, list[str] | str] = {
        "info": [*tvmops, "info", "--json"],
        "check": [*tvmops, "check", *where],
        "tests": [*pytest, str(KIT / "tests")],
        "bench": [*tvmops, "bench", *timed, *where, *work],
        "training": [sys.executable, str(KIT / "benchmarks/training.py"), *where],
    }
    if not importlib.util.find_spec("torch"):
        steps["training"] = "PyTorch is not installed."
    sanitizer = find_sanitizer()
    for tool in SANITIZERS:
        if args.device != "cuda":
            steps[tool] = "It needs --device cuda."
        elif not sanitizer:
            steps[tool] = "compute-sanitizer was not found."
        else:  # These tests allocate each array alone, so no pool hides an access out of bounds.
            tests = [*pytest, str(KIT / "tests/test_plain_arrays.py")]
            steps[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *tests]
    return {name: "Left out by --skip." if name in args.skip else steps[name] for name in STEPS}


def execute(command: list[str], environment: dict[str, str], timeout: float) -> Record:
    """Run a command to its end. What it prints as JSON becomes the record's `result`."""
    record: Record = {"command": shlex.join(command)}
    try:
        process = subprocess.Popen(
            command,
            cwd=KIT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # So that its children can be ended with it.
        )
    except OSError as error:
        return record | _outcome("failed", str(error))
    note = ""
    try:
        process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        note = f"Stopped after {timeout:g} s. Allow more with --timeout."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    out, errors = process.communicate()
    with contextlib.suppress(ValueError):
        record["result"], out = json.loads(out), ""
    record["exit_status"] = process.returncode
    return record | _outcome("failed" if process.returncode else "passed", out + errors + note)


def _outcome(status: str, output: str) -> Record:
    return {"status": status, "output": output}


def records(args: argparse.Namespace, site: Path) -> Iterator[Record]:
    """Take the steps in turn. Only a failed install stops the others."""
    installed = install(site)
    yield {"name": "install"} | installed
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's plugins may need another pytest.
        "TVMOPS_TEST_BUNDLE": str(KIT / "bundle"),
        "TVMOPS_TEST_DEVICE": args.device,
    }
    for name, command in commands(args).items():
        if installed["status"] == "failed":
            yield {"name": name} | _outcome("skipped", "The install failed.")
        elif isinstance(command, str):
            yield {"name": name} | _outcome("skipped", command)
        else:
            yield {"name": name} | execute(command, environment, args.timeout)


def highlights(step: Record) -> list[str]:
    """Return what the person at the terminal should see of a step."""
    lines: list[str] = step["output"].splitlines()
    if step["status"] != "passed":
        return lines[-LINES_SHOWN:]
    if step["name"] == "info":
        return [line for line in step.get("result", {}).get("missing", []) if "GPU" in line]
    return lines[-1:] if step["name"] == "tests" else []


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the CPU modules")
    add("--skip", choices=STEPS, action="append", default=[], help="may be repeated")
    add("--operator", action="append", default=[], help=f"to time, or all (default: {TIMED})")
    add("--shape", action="append", default=[], help="for the bench step, such as 8192x32000")
    add("--dtype", action="append", default=[], help="for the bench step, such as bfloat16")
    add("--timeout", type=float, default=900, help="seconds for each step (default: 900)")
    add("--report", type=Path, default=Path("report.json"), help="default: report.json")
    args = parser.parse_args(argv)
    try:
        args.report.write_text("")
    except OSError as error:
        parser.error(f"--report: {args.report} cannot be written ({error.strerror})")
    return args


def main(argv: list[str]) -> int:
    args = parse(argv)
    steps: list[Record] = []
    host = {"device": args.device, "python": sys.version, "platform": platform.platform()}
    with tempfile.TemporaryDirectory(prefix="tvmops-kit-") as site:
        start = time.monotonic()
        for step in records(args, Path(site)):
            steps.append(step | {"seconds": round(time.monotonic() - start, 2)})
            print(f"{step['name']:10}{step['status']:8}{steps[-1]['seconds']:7.1f} s", flush=True)
            for line in highlights(step):
                print(f"    {line}", flush=True)
            # Written after each step, so that a run that is cut short leaves what it found.
            finished = step["name"] == STEPS[-1]
            passed = finished and all(s["status"] != "failed" for s in steps)
            report = {"passed": passed, "finished": finished, **host, "steps": steps}
            args.report.write_text(json.dumps(report, indent=2) + "\n")
            start = time.monotonic()
    print(f"{'Passed' if passed else 'FAILED'}. The report is {args.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
