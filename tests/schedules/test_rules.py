import ctypes
import functools
import mmap
import re

import numpy as np
import pytest
from schedule_tools import Scheduled, active_rules, only

from tvmops import softmax_with_cross_entropy as loss
from tvmops.check.compare import errors
from tvmops.check.samples import make_inputs
from tvmops.cli import kernel_text
from tvmops.codegen import llvm_codegen
from tvmops.codegen.jobs import Job
from tvmops.runtime.processor import X86_LEVELS, runnable_levels
from tvmops.runtime.variant import Variant
from tvmops.schedules.cpu import RULES
from tvmops.schedules.cpu.schedule import Machine

PLAIN = Variant((("logits", "float32"), ("labels", "int64")), (), ("logits",))
SHAPES = {
    "wide_rows": [((5, 97), -1), ((3, 16), -1), ((33, 1003), -1), ((17, 4129), -1)],
    "narrow_rows": [((16, 1), -1), ((17, 10), -1), ((31, 96), -1), ((9001, 3), -1)],
    "huge_rows": [((1, 65536), -1), ((3, 73731), -1)],
    "strided_rows": [((2, 5, 16), 1), ((3, 70, 31), 1), ((1030, 17), 0)],
    "fallback": [((3, 3), -1), ((4, 70, 3), 1)],
}
EACH_SHAPE = [(rule, *shape) for rule, shapes in SHAPES.items() for shape in shapes]
# Every level with its own vectors, and AVX-512's loops in whatever instructions run here.
LEVELS = [*dict.fromkeys([*X86_LEVELS, *runnable_levels()]), "16 lanes"]


@functools.cache
def scheduled(level):
    if level == "16 lanes":
        return Scheduled(loss, llvm_codegen.machine_for(Job(loss, PLAIN, "x86-64-v4")))
    if level == runnable_levels()[0]:
        return loss
    if level not in runnable_levels():
        pytest.skip(f"this processor cannot run {level}")
    return Scheduled(loss, llvm_codegen.machine_for(Job(loss, PLAIN, level)), level)


def inputs_for(shape, axis, dtype="float32", extra=None):
    inputs = make_inputs(loss, np.random.default_rng(0), shape, dtype, extra or {}, {"axis": axis})
    if inputs["labels"].dtype.kind == "i":
        inputs["labels"].flat[1:40:3] = -100
        inputs["labels"].flat[48:90] = -100
    return inputs


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_each_shape_reaches_its_rule(lanes):
    traced = loss._program(PLAIN)
    for rule, shape, axis in EACH_SHAPE:
        sizes = {
            "#rows": int(np.prod(shape)) // shape[axis],
            "#classes": shape[axis],
            "@inner": int(np.prod(shape[axis:][1:])),
        }
        assert active_rules(traced, Machine(lanes, 4), **sizes) == {rule, "totals"}, shape
    others = {"elementwise", "lanes"}  # The loss has no such nest.
    assert set(SHAPES) == set(RULES.by_kind["loops"]) - others


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("dtype", "extra", "options"),
    [
        ("float32", {}, {}),
        ("float32", {}, {"label_smoothing": 0.1, "reduction": "none"}),
        ("float16", {"labels": "bfloat16", "weight": None}, {"softcap": 4.0, "z_loss": 0.01}),
    ],
)
def test_each_rule_matches_the_reference_also_in_place(level, dtype, extra, options):
    operator = scheduled(level)
    for rule, shape, axis in EACH_SHAPE:
        inputs = inputs_for(shape, axis, dtype, extra)
        shares = errors(operator, loss, inputs, {**options, "axis": axis})
        assert max(shares.values()) <= 1, (rule, shape, shares)
        value, gradient = operator.value_and_grad(**inputs, **options, axis=axis)
        again, _ = operator.value_and_grad(**inputs, **options, axis=axis, out=inputs["logits"])
        np.testing.assert_array_equal(again, value)
        np.testing.assert_array_equal(inputs["logits"], gradient)


def test_the_fallback_alone_is_enough():
    operator = Scheduled(
        loss, Machine(4, 1), rules=only(fallback=RULES.by_kind["loops"]["fallback"])
    )
    for _, shape, axis in EACH_SHAPE:
        shares = errors(operator, loss, inputs_for(shape, axis), {"axis": axis})
        assert max(shares.values()) <= 1, shape


def protect(array, start, size):
    protection = ctypes.CDLL(None).mprotect
    assert protection(ctypes.c_void_p(array.ctypes.data + start), ctypes.c_size_t(size), 0) == 0


def fenced(array, at_end):
    """Return a copy that touches a page which may be neither read nor written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    protect(memory, 0, mmap.PAGESIZE)
    protect(memory, mmap.PAGESIZE + size, mmap.PAGESIZE)
    start = mmap.PAGESIZE + (size - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("extra", [{"weight": None, "prior": None}, {"labels": "float32"}])
def test_no_rule_touches_memory_beside_its_arrays(extra, at_end):
    for _, shape, axis in EACH_SHAPE:
        inputs = inputs_for(shape, axis, extra=extra)
        expected = loss.value_and_grad(**inputs, axis=axis)[1]
        guarded = {name: fenced(array, at_end) for name, array in inputs.items()}
        out = fenced(np.zeros_like(expected), at_end)
        loss.value_and_grad(**guarded, axis=axis, out=out)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("classes", [4096, 65536])
def test_an_ignored_wide_row_is_not_read(classes):
    logits = fenced(np.zeros((3, classes), np.float32), False)
    protect(logits, 0, logits[0].nbytes)
    value, gradient = loss.value_and_grad(logits, [-100, 1, 2])
    assert value == pytest.approx(np.log(classes))
    assert not gradient[0].any()


@pytest.mark.skipif(runnable_levels()[-1] != "x86-64", reason="reads x86-64 assembly")
@pytest.mark.parametrize(("level", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_math_is_vector_arithmetic_of_the_full_width(level, register):
    assembly = kernel_text.assembly(
        Job(loss, Variant(PLAIN.types, ("softcap",), ("logits",)), level)
    )
    assert re.search(rf"vfmadd\d+ps.*%{register}", assembly)
    assert not re.search(r"call\w*\s.*(exp|log|tanh)", assembly)
