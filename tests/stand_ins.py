"""Tiny C kernels for tvmops.scale that are right, slow, wrong, or worse."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np

import tvmops
from tvmops.codegen import toolchain
from tvmops.runtime.variant import plain_variant
from tvmops.tune.trials import Compiled, Work

SIGNATURE = tvmops.scale._signature
VARIANT = plain_variant(SIGNATURE, "float32", {}, {}).compiled(SIGNATURE)
SMALL, FULL = 24, 4000
_RIGHT = "for (int64_t i = 0; i < n; ++i) y[i] = 2 * x[i];"
BODIES = {
    "right": _RIGHT,
    "slow": f"{_RIGHT} usleep(2000);",
    "wrong": f"{_RIGHT} if (n == {FULL}) y[n - 1] += 0.01f;",
    "wrong_when_small": f"{_RIGHT} if (n == {SMALL}) y[0] += 1;",
    "idle": "",
    "overwriting": f"{_RIGHT} x[0] = 7;",
    "crashing": "*(volatile int*)0 = 1;",
    "hanging": "for (;;) pause();",
}
_KERNEL = """
int32_t {name}(const int64_t* words, int64_t* table, int64_t step, int64_t begin, int64_t end,
               int64_t thread) {{
  if (step < 0) {{  // One temporary, and one step with one task, one round and one element.
    table[0] = table[1] = table[2] = table[3] = table[4] = 1;
    table[5] = table[6] = 0;
    return 0;
  }}
  float *x = (float*)words[0], *y = (float*)words[{result}];
  int64_t n = words[{size}];
  {body}
  return 0;
}}
"""


@functools.cache
def _module():
    roles = [parameter.role for parameter in VARIANT.parameters]
    slots = {role: roles.index(role) for role in ("result", "size")}
    kernels = (_KERNEL.format(name=name, body=body, **slots) for name, body in BODIES.items())
    with tempfile.TemporaryDirectory() as folder:
        source, module = Path(folder, "kernels.c"), Path(folder, "kernels.so")
        source.write_text("#include <stdint.h>\n#include <unistd.h>\n" + "".join(kernels))
        toolchain.link("scale", [toolchain.CPU_LAUNCHER, source], module)
        return module.read_bytes()


def stand_in(name):
    return Compiled(name, VARIANT, _module())


def work(default="right"):
    sample = {"x": np.linspace(-1, 1, SMALL, dtype=np.float32)}
    return Work(SIGNATURE, sample, {"x": (FULL,)}, {"factor": 2.0}, stand_in(default))


def trials(runner, names, seconds=0.02, within=60):
    """Measure stand-ins, and return each one's name and trial in the order of finishing."""
    found = runner.measure(work(), map(stand_in, names), seconds, time.monotonic() + within)
    return [(compiled.symbol, trial) for compiled, trial in found]
