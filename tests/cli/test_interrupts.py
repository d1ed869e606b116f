"""Ctrl-C ends each command at once and in silence, with every process that it has started."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import NO_TORCH, PACKAGE, wait_until

# A compiler that never finishes, and has started a pass of its own as real ones do.
STUCK = '#!/bin/sh\nsleep 600 &\ntouch "$HOME/stuck"\nwait\n'
# A declaration that is never traced to its end.
SLOW = """
import pathlib, time, tvmops

@tvmops.operator(x="n")
def slow(x):
    (pathlib.Path.home() / "stuck").touch()
    time.sleep(600)
"""
# A shell starts a background job with SIGINT ignored, which Python would keep.
MAIN = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from tvmops.cli import main; main()
"""
SCALE = "scale --dtype float32"
COMMANDS = {
    "build": f"build {SCALE} --target cuda -o kernels",
    "check": "check scale",
    "check --emulate": "check scale --device cuda --emulate",
    "bench": f"bench {SCALE} --shape 5000 --set factor=2",
    "tune": f"tune {SCALE} --shape 5000 --set factor=2 --budget 600",
    "show": "show slow.py:slow",
}


def started_from(home):
    """Return the command's processes, also those whose parent has gone."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if f"HOME={home}".encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


@pytest.fixture
def home(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in "cc", "g++", "nvcc":
        (tmp_path / "bin" / name).write_text(STUCK)
        (tmp_path / "bin" / name).chmod(0o700)
    (tmp_path / "slow.py").write_text(SLOW)
    yield tmp_path
    for pid in started_from(tmp_path):
        os.kill(pid, signal.SIGKILL)


# A terminal signals the whole group. The harder case is the command alone.
@pytest.mark.parametrize("send", [os.kill, pytest.param(os.killpg, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_that_is_stuck(name, send, home):
    interrupt(name, send, signal.SIGINT, home)


def test_a_terminated_build_leaves_no_temporary_folder(home):
    interrupt("build", os.kill, signal.SIGTERM, home)
    assert not list(home.glob("tvmops-*"))


def interrupt(name, send, number, home):
    variables = {
        "TMPDIR": home,
        "HOME": home,
        "CUDA_HOME": home,
        "CC": "cc",
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": PACKAGE.parent,
        "TVMOPS_CACHE_DIR": home / "cache",
        "TVMOPS_TUNING_LOGS": home / "logs",
    }
    with (home / "errors").open("w") as errors:
        command = subprocess.Popen(
            [sys.executable, "-c", f"{NO_TORCH}{MAIN}", *COMMANDS[name].split()],
            cwd=home,
            env=os.environ | variables,
            stderr=errors,
            start_new_session=True,
        )
    wait_until(lambda: (home / "stuck").exists() or command.poll() is not None, 120)
    assert command.pid in started_from(home), (home / "errors").read_text()
    send(command.pid, number)
    assert command.wait(30) == 128 + number
    wait_until(lambda: not started_from(home))
    assert "Traceback" not in (home / "errors").read_text()
