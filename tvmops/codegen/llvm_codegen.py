"""Schedules a variant for one instruction-set level, and has TVM's LLVM back end compile it."""

from collections.abc import Mapping
from typing import Any

import tvm

from tvmops.codegen.jobs import Job
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.processor import X86_LEVELS
from tvmops.schedules.choice import choose
from tvmops.schedules.cpu import RULES, kernel
from tvmops.schedules.cpu.schedule import Machine

# Bytes in a vector, and vectors that a long loop takes at once. Other processors get the default.
VECTORS = {"x86-64-v4": (64, 4), "x86-64-v3": (32, 4)}
DEFAULT_VECTORS = (16, 2)

# The rules have done the unrolling and vectorising. LLVM's own only lengthens the compile.
_LLVM = {
    "opt-level": 2,
    "cl-opt": [
        "-unroll-runtime:bool=false",
        "-force-vector-width:uint=1",
        "-force-vector-interleave:uint=1",
        "-live-debug-variables:bool=false",
    ],
}


def machine_for(job: Job) -> Machine:
    width, unroll = VECTORS.get(job.level, DEFAULT_VECTORS)
    return Machine(width // item_size(job.variant.compute_type), unroll)


def compiled(job: Job) -> Any:
    """Return TVM's module of machine code for a job."""
    traced, knobs = job.program(), job.knobs
    choices = choose(traced, RULES, machine_for(job), knobs=knobs)
    return machine_code(kernel.functions(job.symbol, traced, choices, knobs.known), job.level)


def machine_code(functions: Mapping[str, Any], level: str) -> Any:
    """Compile low-level functions as they are, so that they keep their plain C interface."""
    processor = {"mcpu": level} if level in X86_LEVELS else {}
    target = tvm.target.Target({"kind": "llvm", **processor, **_LLVM})
    named = {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in functions.items()}
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(named), target)
