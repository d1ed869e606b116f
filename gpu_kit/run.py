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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
SANITIZERS = ("memcheck", "racecheck")
# The most telling come first, since a run may not have the time for all.
STEPS = (
    "info",
    "tensor_cores",
    "tests",
    "bench",
    "tune",
    "gallery",
    "check",
    "memcheck",
    "training",
    "racecheck",
)
PREBUILT = ("tensor_cores", "tune", "gallery")
UNFINISHED = ("pending", "running", "stopped")
BUDGET_SECONDS = 540  # Leaves a minute to spare on a host that allows a command ten.
TICK_SECONDS = 0.05
TIMED = "softmax_with_cross_entropy"  # The others would make the benchmark thrice as long.
LINES_SHOWN = 8  # Of a failed step's output. The report has it all.

Record = dict[str, Any]
Limit = Callable[[], "Record | None"]  # Once it is reached, it gives a running step's outcome.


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
    for name in PREBUILT:
        steps[name] = _prebuilt(name, args)
    if not importlib.util.find_spec("torch"):
        steps |= dict.fromkeys(("tensor_cores", "gallery", "training"), "PyTorch is not installed.")
    sanitizer = find_sanitizer()
    for tool in SANITIZERS:
        if args.device != "cuda":
            steps[tool] = "It needs --device cuda."
        elif not sanitizer:
            steps[tool] = "compute-sanitizer was not found."
        else:  # These tests allocate each array alone, so no pool hides an access out of bounds.
            tests = [*pytest, *(str(KIT / f"tests/test_{n}.py") for n in ("tiles", "plain_arrays"))]
            steps[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *tests]
    chosen = set(args.only or STEPS) - set(args.skip)
    return {name: steps[name] if name in chosen else "It was not chosen." for name in STEPS}


def _prebuilt(name: str, args: argparse.Namespace) -> list[str] | str:
    folder = KIT / "prebuilt"
    if args.device != "cuda" or not folder.is_dir():
        return "It needs --device cuda, and a kit that `make gpu-kit` has packed."
    if name == "tune":
        logs = args.report.with_name("tuning_logs")
        return [sys.executable, str(KIT / "benchmarks/prebuilt.py"), "tune", str(folder), str(logs)]
    where = ["--device", "cuda", "--bundle", str(folder / "bundle"), "--json"]
    return [sys.executable, str(KIT / f"benchmarks/{name}.py"), *where]


def execute(command: list[str], environment: dict[str, str], limit: Limit) -> Record:
    """Run a command to its end or its limit. What it prints as JSON becomes the `result`."""
    # Files, unlike pipes, hold what a step has printed however it ends.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        with subprocess.Popen(
            [sys.executable, str(KIT / "guard.py"), *command],
            cwd=KIT,
            env=environment,
            stdin=subprocess.PIPE,  # Leaving this block closes it, and so ends the step.
            stdout=out,
            stderr=errors,
            start_new_session=True,  # The guard outlives a signal to our whole group.
        ) as guard:
            while guard.poll() is None and not limit():
                time.sleep(TICK_SECONDS)
            cut = limit() if guard.returncode is None else None
        for file in out, errors:
            file.seek(0)
        printed, problems = out.read(), errors.read()
    record: Record = {"command": shlex.join(command), "exit_status": guard.returncode}
    with contextlib.suppress(ValueError):
        record["result"], printed = json.loads(printed), ""
    outcome = cut or _outcome("failed" if guard.returncode else "passed", "")
    texts = printed, problems, outcome["output"]
    return record | _outcome(outcome["status"], "\n".join(t.rstrip() for t in texts if t))


def _outcome(status: str, output: str) -> Record:
    return {"status": status, "output": output}


def run_limit(budget: float) -> Limit:
    """Return the limit of the whole run: its time, and any signal that asks it to end."""
    deadline, caught = time.monotonic() + budget, []
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: caught.append(signal.Signals(number).name))

    def reached() -> Record | None:
        if caught:
            return _outcome("stopped", f"The run was ended by {caught[0]}.")
        if time.monotonic() > deadline:
            return _outcome("stopped", f"The run used its {budget:g} s. Allow more with --budget.")
        return None

    return reached


def step_limit(run: Limit, timeout: float) -> Limit:
    deadline = time.monotonic() + timeout
    hung = _outcome("failed", f"Stopped after {timeout:g} s. Allow more with --timeout.")
    return lambda: run() or (hung if time.monotonic() > deadline else None)


def records(args: argparse.Namespace, site: Path, limit: Limit) -> Iterator[tuple[str, Record]]:
    """Yield each step as it starts and ends. Only a failed install stops the others."""
    yield "install", _outcome("running", "")
    yield "install", (installed := install(site))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",  # So that a step which is cut short shows how far it came.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's plugins may need another pytest.
        "TVMOPS_TEST_BUNDLE": str(KIT / "bundle"),
        "TVMOPS_TEST_EXPORT": str(KIT / "loss.so"),
        "TVMOPS_TEST_DEVICE": args.device,
    }
    for name, command in commands(args).items():
        if installed["status"] == "failed":
            yield name, _outcome("skipped", "The install failed.")
        elif isinstance(command, str):
            yield name, _outcome("skipped", command)
        elif not limit():
            yield name, _outcome("running", "")
            yield name, execute(command, environment, step_limit(limit, args.timeout))


def highlights(name: str, step: Record) -> list[str]:
    """Return what the person at the terminal should see of a step."""
    lines: list[str] = step["output"].splitlines()
    if step["status"] != "passed":
        return lines[-LINES_SHOWN:]
    if name == "info":
        return [line for line in step.get("result", {}).get("missing", []) if "GPU" in line]
    return lines[-1:] if name in ("tests", "gallery") else lines if name in PREBUILT else []


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the CPU modules")
    add("--only", choices=STEPS, action="append", default=[], help="may be repeated")
    add("--skip", choices=STEPS, action="append", default=[], help="may be repeated")
    add("--operator", action="append", default=[], help=f"to time, or all (default: {TIMED})")
    add("--shape", action="append", default=[], help="for the bench step, such as 8192x32000")
    add("--dtype", action="append", default=[], help="for the bench step, such as bfloat16")
    add(
        "--budget", type=float, default=BUDGET_SECONDS, help="seconds in all (default: %(default)s)"
    )
    add("--timeout", type=float, default=900, help="seconds for each step (default: 900)")
    add("--report", type=Path, default=Path("report.json"), help="default: report.json")
    args = parser.parse_args(argv)
    args.report = args.report.resolve()  # It is replaced, which must not befall a link or a device.
    if args.report.exists() and not args.report.is_file():
        parser.error(f"--report: {args.report} cannot be written (it is not a plain file)")
    return args


def unfinished(steps: dict[str, Record]) -> list[str]:
    return [name for name, step in steps.items() if step["status"] in UNFINISHED]


def write_report(args: argparse.Namespace, steps: dict[str, Record]) -> Record:
    """Replace the report in one move, so that it is whole whenever the run is killed."""
    finished = not unfinished(steps)
    report = {
        "passed": finished and all(step["status"] != "failed" for step in steps.values()),
        "finished": finished,
        "device": args.device,
        "python": sys.version,
        "platform": platform.platform(),
        "steps": [{"name": name} | step for name, step in steps.items()],
    }
    draft = Path(f"{args.report}.part")
    try:
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(args.report)
    except OSError as error:
        sys.exit(f"--report: {args.report} cannot be written ({error.strerror}).")
    return report


def main(argv: list[str]) -> int:
    args = parse(argv)
    limit = run_limit(args.budget)
    steps = {name: _outcome("pending", "") | {"seconds": 0} for name in ("install", *STEPS)}
    with tempfile.TemporaryDirectory(prefix="tvmops-kit-") as site:
        start = time.monotonic()
        for name, step in records(args, Path(site), limit):
            steps[name] = step | {"seconds": round(time.monotonic() - start, 2)}
            report = write_report(args, steps)
            if step["status"] != "running":
                print(f"{name:13}{step['status']:8}{steps[name]['seconds']:7.1f} s", flush=True)
                for line in highlights(name, step):
                    print(f"    {line}", flush=True)
            start = time.monotonic()
    failed = any(step["status"] == "failed" for step in steps.values())
    verdict = "FAILED" if failed else "Passed" if report["passed"] else "Unfinished"
    print(f"{verdict}. The report is {args.report}.")
    if rest := " ".join(f"--only {name}" for name in unfinished(steps)):
        print(f"For the other steps, run again with another --report and: {rest}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
