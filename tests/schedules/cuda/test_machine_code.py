"""What nvcc makes of the kernels."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tvmops import softmax_with_cross_entropy as loss
from tvmops.cli.selection import declared
from tvmops.codegen import cuda_codegen, nvcc
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.runtime.dtypes import FLOATS, HALVES, compute_type
from tvmops.runtime.variant import Variant, plain_variant

pytestmark = pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")

ROOT = Path(__file__).parents[3]
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_90": 227}  # That a block may have.


def variant(dtype, soft, every_option):
    types = [("logits", dtype), ("labels", dtype if soft else "int64")]
    types += [(name, compute_type(dtype)) for name in ("weight", "prior") if every_option]
    gradients = ("logits", "labels") if soft and every_option else ("logits",)
    return Variant(tuple(types), ("softcap",) * every_option, gradients)


def compiled(program):
    """Return each kernel's PTX, and the launches, if no kernel has an atomic or spills."""
    source, description = cuda_codegen.source(program)
    codes = [
        "-gencode=arch=compute_80,code=[sm_80,compute_80]",
        "-gencode=arch=compute_90,code=sm_90",
    ]
    binary, report = nvcc.run("test", source, "-fatbin", "--no-compress", *codes, "-Xptxas=-v")
    ptx = binary[binary.index(b"\n.version ") :].partition(b"\0")[0].decode()
    kernels = dict(entry.split("(", 1) for entry in ptx.split(".entry ")[1:])
    assert kernels.keys() == {step.name for step in description.steps}
    assert not re.search(r"\s(atom|red)\.", ptx)
    local = re.findall(
        r"for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report
    )
    assert len(local) == 2 * len(kernels)
    assert [name for name, *sizes in local if sizes != ["0", "0", "0"]] == []
    static = max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
    return kernels, description, static


@pytest.mark.parametrize("every_option", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_wide_accesses_no_spills_and_no_atomics(dtype, soft, every_option):
    program = loss._program(variant(dtype, soft, every_option), waits=False)
    kernels, description, _ = compiled(program)
    (team,) = (body for name, body in kernels.items() if name.startswith("team_rows"))
    first, _, last = (kernels[s.name] for s in description.steps if s.name.startswith("huge_rows"))
    for body in (team, first, last):
        assert re.search(r"ld\.global\S*\.v4\.[ubf]32", body)
    for body in (team, last):
        assert re.search(r"st\.global\S*\.v4\.[ubf]32", body)


def in_a_loop(kernel, instruction):
    """Tell whether the instruction lies between a label and a branch back to it."""
    branches = {at[1]: at.start() for at in re.finditer(r"bra(?:\.uni)?\s+(\$L\w+);", kernel)}
    labels = re.finditer(r"(\$L\w+):", kernel)
    return any(instruction in kernel[at.end() : branches.get(at[1], 0)] for at in labels)


def tiled(name, wrt="", dtype="bfloat16", quick=False):
    return pytest.param(name, wrt.split(), dtype, marks=[pytest.mark.thorough] * (not quick))


@pytest.mark.parametrize(
    ("name", "wrt", "dtype"),
    [
        tiled("benchmarks/products.py:product", quick=True),
        tiled("attention", quick=True),
        *(tiled("benchmarks/products.py:product", dtype=dtype) for dtype in FLOATS[:3]),
        *(tiled("attention", "q k v", dtype) for dtype in FLOATS),
        *(tiled(f"benchmarks/fusion.py:{name}", "q k v") for name in ("causal", "local", "packed")),
        tiled("benchmarks/fusion.py:focal_head", "hidden matrix"),
        tiled("linear_log_probs", "hidden matrix"),
        tiled("linear_distillation", "hidden matrix"),
        tiled("examples/linear_gelu.py:linear_gelu", "x weight bias"),
        tiled("examples/conv2d.py:conv2d", "x weight"),
    ],
)
def test_tiles_use_their_unit_and_fit_each_chip(name, wrt, dtype):
    operator = declared(f"{ROOT}/{name}" if ":" in name else name)
    plain = plain_variant(operator._signature, dtype, {}, {})
    program = operator._program(replace(plain, gradients=tuple(wrt)), waits=False)
    kernels, description, static = compiled(program)
    tiles = [
        body for body in kernels.values() if ("ldmatrix" if dtype in HALVES else "cp.async") in body
    ]
    multiply = "mma.sync.aligned.m16n8k16" if dtype in HALVES else f"fma.rn.f{dtype[-2:]}"
    assert tiles and all(in_a_loop(body, multiply) for body in tiles)
    assert any(in_a_loop(body, "cp.async.cg") for body in tiles)
    assert any("mma." in body for body in kernels.values()) == (dtype in HALVES)
    for limit, size in itertools.product(SHARED_KIB.values(), (64, 128, 1024)):
        known = {p.name: size if p.role == "size" else 1 for p in program.parameters}
        planned = description.for_sizes(known | {SHARED_LIMIT: (limit << 10) - static})
        for step in planned.steps:
            own = static if ".shared ." in kernels[step.name] else 0
            assert step.shared_bytes + own <= limit << 10
