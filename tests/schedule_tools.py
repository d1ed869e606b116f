"""Compiles with chosen rules and vector widths, and runs programs that no operator declares."""

import io
import struct
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from tvmops.check.emulator import Emulator
from tvmops.codegen import cuda_codegen, llvm_codegen, toolchain
from tvmops.ir.graph import TRUE, argument, const, substitute
from tvmops.ir.program import Program
from tvmops.runtime.arrays import address
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.cuda.gpu import Code
from tvmops.runtime.cuda.kernel import BINARY, DESCRIPTION, SOURCE, CudaKernel
from tvmops.runtime.cuda.launches import SHARED_LIMIT, WORKSPACE
from tvmops.runtime.library import CpuKernel, open_library
from tvmops.runtime.operator import Operator
from tvmops.runtime.parameters import Parameter
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.threads import get_num_threads, openmp
from tvmops.schedules.choice import choose
from tvmops.schedules.cpu import RULES, kernel
from tvmops.schedules.knobs import Knobs


def only(**rules):
    """Return the CPU's rules, with these in the place of those for loops."""
    return replace(RULES, by_kind={**RULES.by_kind, "loops": rules})


def program_of(names, function):
    return Program(tuple(Parameter(name, "input") for name in names), function, CallSpec(()))


def compile_program(traced, machine, level=None, rules=RULES, variant=None):
    functions = kernel.functions("kernel", traced, choose(traced, rules, machine))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        module = llvm_codegen.machine_code(functions, level or runnable_levels()[0])
        module.write_to_file(str(folder / "kernel.o"))
        toolchain.link("test", [toolchain.CPU_LAUNCHER, folder / "kernel.o"], folder / "kernel.so")
        return CpuKernel(open_library(folder / "kernel.so"), "kernel", variant)


def run(compiled, *arguments):
    words = [a if isinstance(a, int) else address(a) for a in arguments]
    packed = struct.pack(f"{len(words)}q", *words)
    assert not compiled._run(compiled._entry, packed, get_num_threads(), openmp())


def emulate(traced):
    """Return a function that runs a program's CUDA kernels on NumPy arrays and sizes."""
    source, description = cuda_codegen.source(traced)
    gpu = Emulator()
    kernels = gpu.load(
        Code(tuple({step.name: 0 for step in description.steps}), source.encode(), b"")
    )

    def call(*arguments):
        words = [a if isinstance(a, int) else address(a) for a in arguments]
        known = dict(zip((p.name for p in traced.parameters), words, strict=True)) | {
            SHARED_LIMIT: gpu.shared_limit
        }
        known[WORKSPACE], _owner = gpu.allocate(description.for_sizes(known).workspace_bytes)
        for step in description.for_sizes(known).steps:
            size = (step.tasks, step.threads, step.shared_bytes)
            gpu.launch(kernels[step.name], *size, 0, step.parameters)

    return call


def active_rules(traced, machine, **sizes):
    known = {argument(name): const(size) for name, size in sizes.items()}
    choices = choose(traced, RULES, machine)
    return {choice.rule for choice in choices if substitute(choice.active, known) is TRUE}


class Scheduled(Operator):
    """An operator compiled for a given machine, level and set of rules."""

    def __init__(self, declared, machine, level=None, rules=RULES):
        super().__init__(declared._signature)
        self._how, self._declared, self._kernels = (machine, level, rules), declared, {}

    def _kernel(self, variant, extent, gpu):
        if variant not in self._kernels:
            traced = self._declared._program(variant)
            served = variant.compiled(self._signature, traced.spec)
            self._kernels[variant] = compile_program(traced, *self._how, served)
        return self._kernels[variant]


class ScheduledForCuda(Operator):
    """An operator compiled with some settings, whose source may be `edited`."""

    def __init__(self, declared, settings=None, edited=lambda source: source):
        super().__init__(declared._signature)
        self._declared, self._knobs, self._edited = declared, Knobs(settings or {}), edited
        self._modules = {}

    def _kernel(self, variant, extent, gpu):
        traced = self._declared._program(variant, waits=False)
        if variant not in self._modules:
            source, description = cuda_codegen.source(traced, self._knobs)
            parts = {SOURCE: self._edited(source), DESCRIPTION: description.to_json(), BINARY: ""}
            with zipfile.ZipFile(module := io.BytesIO(), "w") as archive:
                for suffix, text in parts.items():
                    archive.writestr(f"kernel{suffix}", text)
            self._modules[variant] = module.getvalue()
        served = variant.compiled(self._signature, traced.spec)
        return CudaKernel(self._modules[variant], "kernel", served, gpu)
