"""Runs Python code in a fresh process, and watches processes."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import tvmops

PACKAGE = Path(tvmops.__file__).parent
NO_TVM = "import sys; sys.modules['tvm'] = None"
NO_TORCH = "import sys; sys.modules['torch'] = None"  # TVM would take seconds to import it.
COMMAND = "from tvmops.cli import main; sys.argv[1:] = {!r}; main()"
SMALL_CALL = """
    import numpy as np, tvmops
    value = tvmops.softmax_with_cross_entropy(np.zeros((2, 4), np.float32), [0, 3])
    assert abs(value - np.log(4)) < 1e-5, value
"""


def run_python(*blocks, package=PACKAGE, **variables):
    """Run the blocks of code in order and return what they print. None unsets a variable."""
    environment = os.environ | {
        "PYTHONPATH": f"{package.parent}{os.pathsep}{Path(__file__).parent}"
    }
    environment = {k: str(v) for k, v in (environment | variables).items() if v is not None}
    command = [sys.executable, "-P", "-c", "\n".join(map(textwrap.dedent, blocks))]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def children(pid):
    """Return the processes that any thread of a process has started."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        if (fields := _status(path.name)) and int(fields[1]) == pid:
            found.append(int(path.name))
    return found


def is_running(pid):
    return (_status(pid) or "Z")[0] != "Z"


def _status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met in time"
        time.sleep(0.05)
    return result
