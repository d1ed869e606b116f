"""Every math function, on each CPU level and under CUDA emulation, against wider arithmetic."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
from schedule_tools import compile_program, emulate, only, program_of, run

from tvmops.codegen import cuda_codegen, nvcc
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import (
    Buffer,
    apply,
    argument,
    axes_of,
    cast,
    const,
    intern,
    load,
    reduce,
)
from tvmops.ir.operations import MAX_SHIFTED
from tvmops.runtime.processor import runnable_levels
from tvmops.schedules.cpu import RULES
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.schedule import Machine
from tvmops.schedules.cpu.subnormals import RAISED_EXP

DTYPES = ("float32", "float64")
TARGETS = (*runnable_levels(), "cuda")
BINARY = ("pow", "atan2", "hypot", "fmod", "copysign", "nextafter")
# The greatest relative error, in units of the type's epsilon.
LIMITS = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "abs", "sqrt"), 0),
    **dict.fromkeys(("fmod", "copysign", "nextafter"), 0),
    **dict.fromkeys(("asin", "acos", "atan", "hypot", "pow", "rsqrt"), 1),
    **dict.fromkeys(("atan2", "sin", "cos", "exp", "exp2", "exp10", "expm1", "cosh"), 2),
    **dict.fromkeys(("log", "log1p", "log2", "log10", "tanh", "sigmoid", "erf", "tan"), 3),
    **dict.fromkeys(("sinh", "asinh", "acosh", "atanh"), 3),
}
EXPONENTS = (0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1.5, math.inf, math.nan)
NARROW = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
EXACT = {
    "exp10": lambda x: 10**x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.array([math.erf(value) for value in x.astype(float)]),
    "round": np.rint,
}
SAMPLES = 100_000


def specials(dtype):
    info = np.finfo(dtype)
    top = np.longdouble(info.max)
    edges = [np.log(top), np.log(2 * top), np.log2(top), np.log10(top), 1, 0.5, 2**20, 1 / info.eps]
    edges = np.array(edges, dtype)
    plain = [0, 1.5, 2, 2.5, 3, 4, 10, np.inf, np.nan, info.max, info.tiny, info.tiny / 8]
    plain = np.array([*plain, info.smallest_subnormal, 2 / info.eps, 65520, 257, 2049], dtype)
    sizes = np.concatenate([plain, edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    return np.concatenate([sizes, -sizes])


@functools.cache
@np.errstate(all="ignore")
def whole_range(dtype):
    """Return first and second operands."""
    rng, info, special = np.random.default_rng(0), np.finfo(dtype), specials(dtype)
    edge, few = float(np.log(info.max)), SAMPLES // 10

    def any_bits():
        return np.frombuffer(rng.bytes(2 * SAMPLES * info.bits // 8), dtype) * 1  # Quiet NaN only.

    def signed_sizes(least, most):
        return np.exp(rng.uniform(np.log(least), np.log(most), few)) * rng.choice([-1, 1], few)

    bases, near_one = abs(signed_sizes(0.3, 3)), 1 + signed_sizes(info.eps, 1)
    pairs = [
        (any_bits(), any_bits()),
        (rng.uniform(-1.1 * edge, 1.1 * edge, SAMPLES), rng.integers(-20, 20, SAMPLES)),
        rng.uniform(-2, 2, (2, SAMPLES)),
        rng.uniform(-10, 10, (2, few)),
        (signed_sizes(1e-9, 1e9), rng.uniform(-5, 5, few)),
        (np.round(signed_sizes(1, 2**21)) * np.arccos(np.longdouble(0)), signed_sizes(1e-9, 1e9)),
        # Powers of every size, from bases whose logarithm is hard to get right enough.
        *((x, rng.uniform(-1.1 * edge, 1.1 * edge, few) / np.log(x)) for x in (bases, near_one)),
        (np.repeat(special, special.size), np.tile(special, special.size)),
    ]
    return tuple(np.concatenate([pair[i].astype(dtype) for pair in pairs]) for i in (0, 1))


@functools.cache
@np.errstate(all="ignore")
def exact(name, dtype):
    operands = whole_range(dtype)[: 1 + (name in BINARY)]
    if LIMITS[name]:
        wider = np.float64 if dtype == "float32" else np.longdouble
        operands = [operand.astype(wider) for operand in operands]
    return (EXACT.get(name) or getattr(np, name))(*operands)


def program(dtype, values):
    """Return a program that stores each of `values(x, y)`."""
    shape = (argument("rows"), argument("columns"))
    axes = axes_of(shape)
    nodes = values(*(load(Buffer(name, dtype, shape), axes) for name in "xy"))
    stores = tuple(Stage(Buffer(f"out{i}", dtype, shape), axes, n) for i, n in enumerate(nodes))
    return program_of(
        ("x", "y", *(store.buffer.name for store in stores), "rows", "columns"), Function(stores)
    )


def evaluate(values, x, y, target, lanes=8, rule="wide_rows"):
    traced = program(x.dtype.name, values)
    results = [np.empty_like(x) for _ in traced.function.results]
    if target == "cuda":
        emulate(traced)(x, y, *results, 1, x.size)
    else:

        def unsaved(nest, machine, _):  # With nothing to save, the wide rule takes any length.
            return RULES.by_kind["loops"][rule](nest, machine, {"save": 0})

        run(
            compile_program(traced, Machine(lanes, 1), target, only(**{rule: unsaved})),
            x,
            y,
            *results,
            1,
            x.size,
        )
    return results


def every_function(x, y):
    return [apply(name, *(x, y)[: 1 + (name in BINARY)]) for name in LIMITS]


@np.errstate(all="ignore")
def assert_close(name, found, wanted, limit, *operands):
    info, rounded = np.finfo(found.dtype), wanted.astype(found.dtype)
    same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    error = abs(found[~same] - wanted[~same])
    underflow = 2 * info.smallest_subnormal if np.any(limit) else 0
    allowed = np.broadcast_to(limit * info.eps, same.shape)[~same] * abs(wanted[~same]) + underflow
    same[~same] = (error <= allowed) & np.isfinite(rounded[~same])
    wrong = ~same | ((np.signbit(found) != np.signbit(rounded)) & ~np.isnan(rounded))
    assert not wrong.any(), (name, *(values[wrong][:3] for values in (*operands, found, rounded)))


def test_every_expanded_function_has_a_limit():
    assert FUNCTIONS.keys() - LIMITS.keys() == {"logaddexp", RAISED_EXP}  # These are tested below.


@pytest.mark.parametrize("target", [TARGETS[0], "cuda"])
@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_logaddexp_and_the_exponential_of_a_gap(dtype, target):
    def values(x, y):
        return [apply("logaddexp", x, y), apply("exp", apply(MAX_SHIFTED, -apply("abs", x)))]

    x, y = whole_range(dtype)
    wide, eps = x.astype(np.longdouble), np.finfo(dtype).eps
    total, tail = evaluate(values, x, y, target)
    # A sum near 0 is a difference, so its error goes with its terms.
    np.testing.assert_allclose(total, np.logaddexp(wide, y).astype(dtype), 4 * eps, 4 * eps)
    # A gap has been rounded once, and may lose as much again.
    assert_close("gap", tail, np.exp(-abs(wide)), 2 + np.fmin(abs(x), 800) * 0.7, x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_function_is_right_over_its_whole_range(dtype, target):
    x, y = whole_range(dtype)
    for name, found in zip(LIMITS, evaluate(every_function, x, y, target), strict=True):
        limit = LIMITS[name]
        if (target, dtype) == ("cuda", "float32") and name in ("exp", "sigmoid"):
            limit = limit + np.fmin(abs(x), 100) * 0.7  # It rounds x / ln(2) first.
        assert_close(name, found, exact(name, dtype), limit, x, y)


def test_scalars_and_long_vectors_give_the_same_bits():
    x, y = (operand[::-23].copy() for operand in whole_range("float32"))
    scalars = evaluate(every_function, x, y, TARGETS[0], rule="fallback")
    vectors = evaluate(every_function, x, y, TARGETS[0], lanes=64)
    for name, found, wanted in zip(LIMITS, vectors, scalars, strict=True):
        assert_close(name, found, wanted, 0, x, y)


def test_libm_is_called_on_constants_and_on_a_rows_own_values():
    def values(x, y):
        total = reduce("sum", apply("atan2", x, 2), x.args[1])
        return [apply("hypot", total, y) + apply("sin", const(1e9, x.dtype))]

    compiled = compile_program(program("float64", values), Machine(4, 2))
    for shape in [(1, 1), (37, 5), (3, 301)]:
        x, y, found = np.random.default_rng(0).normal(size=(3, *shape))
        run(compiled, x, y, found, *shape)
        wanted = np.hypot(np.atan2(x, 2).sum(1, keepdims=True), y) + np.sin(1e9)
        np.testing.assert_allclose(found, wanted, rtol=1e-13)


@pytest.mark.parametrize("target", [TARGETS[0], "cuda"])
@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_constant_exponents(dtype, target):
    x = whole_range(dtype)[0][::-23].copy()
    results = evaluate(lambda x, _: [apply("pow", x, y) for y in EXPONENTS], x, x, target)
    for y, found in zip(EXPONENTS, results, strict=True):
        assert_close(y, found, np.pow(x.astype(np.longdouble), np.full(x.size, y)), 1.5, x)


@pytest.mark.parametrize("level", runnable_levels())
@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_users_expect_to_be_exact(dtype, level):
    def values(x, y):
        logarithms = apply("log2", apply("exp2", x)), apply("log10", y)
        return [*logarithms, apply("pow", 3, x), apply("erf", y * 4), apply("tanh", y * 20)]

    n = np.arange(11, dtype=dtype)
    log2, log10, power, erf, tanh = evaluate(values, n, (10 ** np.arange(11)).astype(dtype), level)
    np.testing.assert_array_equal([log2, log10, power], [n, n, 3 ** np.arange(11)])
    np.testing.assert_array_equal([erf[1:], tanh[1:]], 1)


def both_roundings(x, _):
    return [intern("rounded", x.dtype, (x,), name) for name in NARROW]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_rounding_to_16_bits(dtype, target):
    x = whole_range(dtype)[0]
    for name, found in zip(NARROW, evaluate(both_roundings, x, x, target), strict=True):
        # ml_dtypes would round a float64 twice, so it gets one that is already a bfloat16's.
        fraction, power = np.frexp(x)
        steps = 2.0 ** np.clip(power + 133, -2, 8)  # A subnormal one has fewer digits.
        once = np.ldexp(np.rint(fraction * steps) / steps, power)
        given = once if (name, dtype) == ("bfloat16", "float64") else x
        assert_close(name, found, given.astype(NARROW[name]).astype(dtype), 0, x)


@pytest.mark.skipif(nvcc.find() is None, reason="nvcc was not found")
def test_nvcc_compiles_every_function():
    def values(x, y):
        wide = every_function(*(cast(v, "float64") for v in (x, y)))
        return [sum(every_function(x, y) + both_roundings(x, y)), sum(wide)]

    assert nvcc.run("test", cuda_codegen.source(program("float32", values))[0], "-ptx")[0]
