"""Schedules a variant for CUDA, and has TVM write its kernels as CUDA C."""

import zipfile
from pathlib import Path

import tvm

from tvmops.codegen import nvcc
from tvmops.codegen.cuda_printer import cuda_c, with_launch_bounds
from tvmops.codegen.jobs import Job
from tvmops.ir.program import Program
from tvmops.runtime.cuda.gpu import EMULATED
from tvmops.runtime.cuda.kernel import BINARY, DESCRIPTION, SOURCE
from tvmops.runtime.cuda.launches import Description
from tvmops.schedules.choice import choose
from tvmops.schedules.cuda import rules_for
from tvmops.schedules.cuda.kernels import BOUND, kernels
from tvmops.schedules.knobs import Knobs

_PRIMITIVES = Path(__file__).with_name("device.h")
_KERNEL_LAUNCH = 2  # TVM's calling convention for a __global__ function.


def source(traced: Program, knobs: Knobs | None = None) -> tuple[str, Description]:
    """Return a program's kernels as one self-contained file, and how to launch them."""
    knobs = knobs or Knobs()
    functions, description = kernels(choose(traced, rules_for(traced), knobs=knobs), knobs.known)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    attributes = {"target": target, "calling_conv": _KERNEL_LAUNCH}
    module = tvm.IRModule()
    # Without the 1, nvcc spills registers in the hope of fitting more blocks on a multiprocessor.
    for name, function in functions.items():
        kernel = with_launch_bounds(function, int(function.attrs[BOUND]), fewest_blocks=1)
        module[name] = kernel.with_attr({**attributes, "global_symbol": name})
    return cuda_c(module, target, _PRIMITIVES.read_text()), description


def write(job: Job, path: Path) -> None:
    """Write a module that holds one variant."""
    text, description = source(job.program(), job.knobs)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(job.symbol + SOURCE, text)
        archive.writestr(job.symbol + DESCRIPTION, description.to_json())
        binary = b"" if job.level == EMULATED else nvcc.machine_code(job.name, text, job.level)
        archive.writestr(job.symbol + BINARY, binary)
