"""bfloat16 products on a matrix unit: around a stand-in everywhere, and on AMX if it is here."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from contractions import guarded
from declaring import normal, over
from ml_dtypes import bfloat16
from schedule_tools import Scheduled
from tvm import tirx

import tvmops
from tvmops import te
from tvmops.codegen import llvm_codegen
from tvmops.codegen.jobs import Job
from tvmops.ir.graph import TRUE, bits_as, const
from tvmops.runtime.variant import plain_variant
from tvmops.schedules.cpu.matrix_unit import REGISTERS, SIDE
from tvmops.schedules.cpu.product.boxes import matrices_at
from tvmops.schedules.cpu.schedule import Machine
from tvmops.schedules.tir import flat_buffer, index


def copy(emit, *words):
    source, to = matrices_at(emit, words, "float32")
    with emit.loop(SIDE) as row:
        emit.write(to.buffer, to.at(row), emit.read(source.buffer, source.at(row), SIDE), SIDE)


def zero(emit, *words):
    (to,) = matrices_at(emit, words, "float32")
    emit.write(to.buffer, to.start, const(0, "float32"), SIDE * SIDE)


def halves(cell):
    bits = bits_as(cell, "uint32")
    return bits_as(bits << 16, "float32"), bits_as(bits >> 16 << 16, "float32")


def multiply(emit, *words):
    """What Intel's manual gives for TDPBF16PS."""
    c, a, b = matrices_at(emit, words, "float32")
    with emit.loop(SIDE) as m, emit.loop(SIDE) as k:
        total = emit.read(c.buffer, c.at(m), SIDE)
        cells = emit.read(a.buffer, a.at(m, k)), emit.read(b.buffer, b.at(k), SIDE)
        for x, y in zip(*map(halves, cells), strict=True):
            total += x * y
        emit.write(c.buffer, c.at(m), total, SIDE)


class StandIn:
    """A matrix unit whose registers are on the stack."""

    dtype = "bfloat16"
    usable = staticmethod(lambda emit: TRUE)

    def __init__(self, emit):
        cells = flat_buffer("registers", "float32", REGISTERS * SIDE * SIDE, 64)
        emit.add(tirx.AllocBuffer(cells))
        first = tirx.reinterpret("int64", tirx.address_of(tirx.BufferLoad(cells, [index(0)])))
        self.emit, self.first = emit, emit.adopt(first, "int64")

    def words(self, *registers):
        return [x for n in registers for x in (self.first + n * 4 * SIDE * SIDE, const(SIDE))]

    def zero(self, register):
        self.emit.call(zero, *self.words(register))

    def load(self, register, address, row_bytes):
        self.emit.call(copy, address, row_bytes // 4, *self.words(register))

    def store(self, register, address, row_bytes):
        self.emit.call(copy, *self.words(register), address, row_bytes // 4)

    def multiply(self, *registers):
        self.emit.call(multiply, *self.words(*registers))

    def release(self):
        pass


@tvmops.operator(a="m k", b="k n")
def product(a, b, *, scaled=False):
    def element(i, j):
        return over(te.sum, a.shape[1], lambda k: (a[i, k] * 0.1 if scaled else a[i, k]) * b[k, j])

    return te.unrounded(te.compute((a.shape[0], b.shape[1]), element))


def assembly(dtype):
    variant = plain_variant(product._signature, dtype, {"b": "bfloat16"}, {})
    module = llvm_codegen.compiled(Job(product._source(variant, waits=True), variant, "x86-64-v4"))
    return module.inspect_source("asm")


HAS_AMX = "amx_bf16" in Path("/proc/cpuinfo").read_text()
ON_AMX = pytest.mark.skipif(not HAS_AMX, reason="this processor has no AMX")


@pytest.fixture(params=["stand-in", pytest.param("AMX", marks=ON_AMX)])
def on_unit(request):
    return lambda op: op if request.param == "AMX" else Scheduled(op, Machine(16, 4, 32, StandIn))


@pytest.mark.parametrize("scaled", [False, True])
def test_edges_and_blocks(on_unit, scaled):
    operator = functools.partial(on_unit(product), scaled=scaled)
    for m, k, n in (3, 0, 5), (3, 1, 1), (16, 32, 16), (17, 33, 47), (50, 801, 290), (5, 7001, 33):
        a, b = (guarded(normal(*shape).astype(bfloat16), True) for shape in ((m, k), (k, n)))
        wide_a, wide_b = a.astype(float) * (0.1 if scaled else 1), b.astype(float)
        allowed = 2e-5 * (np.abs(wide_a) @ np.abs(wide_b))
        assert (np.abs(operator(a, b) - wide_a @ wide_b) <= allowed).all()
        if k:
            a[-1, -1] = b[-1, -1] = np.inf
            finite = np.isfinite(operator(a, b))
            assert finite[:-1, :-1].all() and not (finite[-1].any() or finite[:, -1].any())


def test_attention_keeps_its_accuracy_and_its_masks(on_unit):
    q, k, v, up = (
        normal(1, 2, n, 40, seed=s).astype(bfloat16) for s, n in enumerate((90, 150, 150, 90))
    )
    given = {"causal": True, "wrt": (0, 1, 2), "upstream": up}
    # Only the unit differs, so nearly every result rounds to the same bfloat16.
    value, gradients = Scheduled(tvmops.attention, Machine(16, 4, 32)).value_and_grad(
        q, k, v, **given
    )
    operator = on_unit(tvmops.attention)
    for _ in "clean", "with NaN under the mask":
        found = operator.value_and_grad(q, k, v, **given)
        for a, b in zip((found[0], *found[1]), (value, *gradients), strict=True):
            assert (a == b).mean() > 0.98
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=2**-7, atol=2e-5)
        k[:, :, 90:] = v[:, :, 90:] = np.nan


def test_the_instructions_are_emitted_only_for_bfloat16():
    code = assembly("bfloat16")
    found = re.findall(r"^\t((?:ldtile|tile|tdp)\w+)\t?(.*)", code, re.M)
    assert (found[0][0], found[-1][0]) == ("ldtilecfg", "tilerelease")
    tile = {f"%tmm{6 + j}, %tmm{4 + i}, %tmm{2 * i + j}" for i in (0, 1) for j in (0, 1)}
    assert tile <= {operands for name, operands in found if name == "tdpbf16ps"}
    assert "tdpbf16ps" not in assembly("float32")
    # None is inlined, even the smallest.
    assert set(re.findall(r"(\w+routine\d+):", code)) == set(
        re.findall(r"call\w*\t(\w+routine\d+)", code)
    )
