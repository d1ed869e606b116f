"""Schedules a variant for one instruction-set level, and has TVM's LLVM back end compile it."""

from collections.abc import Mapping
from typing import Any

import tvm

from tvmops.codegen.jobs import Job
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.processor import X86_LEVELS
from tvmops.schedules.choice import choose
from tvmops.schedules.cpu import RULES, kernel
from tvmops.schedules.cpu.matrix_unit import Amx
from tvmops.schedules.cpu.schedule import Machine

# Bytes in a vector, vectors that a long loop takes at once, and registers that hold one.
VECTORS = {"x86-64-v4": (64, 4, 32), "x86-64-v3": (32, 4, 16)}
DEFAULT_VECTORS = (16, 2, 16)
# The matrix unit that some processors of a level have, and LLVM's names for its features.
MATRIX_UNITS = {"x86-64-v4": (Amx, ["+amx-tile", "+amx-bf16"])}

# The rules have done the unrolling and vectorising. LLVM's own only lengthens the compile.
_LLVM = {
    "opt-level": 2,
    "cl-opt": [
        "-unroll-runtime:bool=false",
        "-force-vector-width:uint=1",
        "-force-vector-interleave:uint=1",
        # TVM says that no two buffers overlap, which is false of a routine's and its caller's.
        "-inlinedefault-threshold:int=-1000000",
        "-live-debug-variables:bool=false",
    ],
}


def machine_for(job: Job) -> Machine:
    width, unroll, registers = VECTORS.get(job.level, DEFAULT_VECTORS)
    unit, _ = MATRIX_UNITS.get(job.level, (None, []))
    unit = unit if unit and unit.dtype == job.variant.dtype else None  # Others need all their bits.
    return Machine(width // item_size(job.variant.compute_type), unroll, registers, unit)


def compiled(job: Job) -> Any:
    """Return TVM's module of machine code for a job."""
    traced, knobs = job.program(), job.knobs
    choices = choose(traced, RULES, machine_for(job), knobs=knobs)
    return machine_code(kernel.functions(job.symbol, traced, choices, knobs.known), job.level)


def machine_code(functions: Mapping[str, Any], level: str) -> Any:
    """Compile low-level functions as they are, so that they keep their plain C interface."""
    _, features = MATRIX_UNITS.get(level, (None, []))
    processor = {"mcpu": level, "mattr": features} if level in X86_LEVELS else {}
    target = tvm.target.Target({"kind": "llvm", **processor, **_LLVM})
    named = {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in functions.items()}
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(named), target)
