"""CUDA's rule for chains, under emulation. tests/schedules/test_chains.py has random ones."""

import itertools
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from declaring import normal, over
from random_chains import Recipe
from schedule_tools import ScheduledForCuda

import tvmops
from tvmops import te
from tvmops.check.compare import errors, one_pass
from tvmops.check.emulator import ORDERS, Emulator
from tvmops.check.emulator.traffic import SECTOR, CountingEmulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.oracles import oracle_for
from tvmops.codegen import cuda_codegen
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.runtime.variant import plain_variant
from tvmops.schedules.knobs import CUDA

BFLOAT16 = ml_dtypes.bfloat16
GPU = Emulator()
# Heads, groups, queries, keys and widths: one slab, two, chunks, misaligned, parts, and empty.
SHAPES = [
    (2, 1, 140, 150, 16, 24),
    (1, 1, 40, 70, 128, 72),
    (1, 1, 20, 70, 136, 200),
    (2, 2, 33, 65, 7, 70),
    (1, 1, 2, 600, 8, 8),
    (1, 1, 3, 0, 8, 8),
]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def heads(count, groups, n, m, d, e, dtype=BFLOAT16):
    shapes = {
        "q": (count, n, d),
        "k": (groups, m, d),
        "v": (groups, m, e),
        "upstream": (count, n, e),
    }
    return {
        name: normal(1, *shape, seed=ord(name[0])).astype(dtype) for name, shape in shapes.items()
    }


def everything(gpu, arrays, operator=tvmops.attention, **options):
    value, gradients = OnGpu(operator, gpu).value_and_grad(**arrays, wrt=(0, 1, 2), **options)
    return [array.tobytes() for array in (value, *gradients)]


def assert_within_limits(operator, shapes, dtype, **options):
    for shape in shapes:
        inputs = heads(*shape, dtype)
        upstream = inputs.pop("upstream")
        shares = errors(OnGpu(operator, GPU), tvmops.attention, inputs, options, upstream)
        assert max(shares.values()) <= 1, (shape, shares)


@pytest.mark.parametrize("dtype", [BFLOAT16, thorough(np.float16), thorough(np.float32)])
def test_each_kernel_of_attention(dtype):
    assert_within_limits(tvmops.attention, SHAPES, dtype, window=100)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(8))
def test_any_setting_gives_right_results(seed):
    rng = random.Random(seed)
    settings = {f"chain.{knob}": rng.choice(values) for knob, values in CUDA["chain"].items()}
    operator = ScheduledForCuda(tvmops.attention, settings)
    assert_within_limits(operator, SHAPES, (BFLOAT16, np.float32)[seed % 4 == 3], causal=True)


def test_weights_too_small_for_float16_keep_their_digits_on_tensor_cores():
    q, k, v = np.zeros((3, 1, 1, 64, 16), np.float16)
    q[..., 0], k[:, :, 1:, 0], v[:, :, 1:] = 1, -20, 2**15  # Weights of 2e-9 carry the result.
    found = OnGpu(tvmops.attention, gpu := CountingEmulator())(q, k, v, scale=1.0)
    np.testing.assert_allclose(found, 63 * np.exp(-20) * 2**15, rtol=2**-10)
    OnGpu(tvmops.attention, twin := CountingEmulator())(*(x.astype(BFLOAT16) for x in (q, k, v)))
    ours, bfloat16 = (sum(x.matrix_instructions for x in g.launches) for g in (gpu, twin))
    assert ours == 1.5 * bfloat16 > 0  # The second product takes two instructions for one.


def test_only_a_gpu_s_limits_allow_for_rounded_weights():
    inputs = heads(*SHAPES[0])
    upstream, oracle = inputs.pop("upstream"), oracle_for(tvmops.attention)
    case = oracle.case(inputs, {}, lambda *_: upstream)
    assert max(one_pass(OnGpu(tvmops.attention, GPU), case).values()) > 1
    assert max(one_pass(tvmops.attention, case).values()) <= 1
    # One rounding of each term, which is at most the largest value, and one of the result.
    assert oracle.on_gpu(case).value.limit.max() < 2 * 2**-8 * np.abs(inputs["v"]).max()
    single = oracle.case({n: a.astype(np.float32) for n, a in inputs.items()}, {}, lambda *_: 1.0)
    assert oracle.on_gpu(single) is single


@pytest.mark.parametrize("width", [64, 128])
def test_the_main_loops_have_no_conflicts_and_read_whole_sectors(width):
    everything(gpu := CountingEmulator(), heads(1, 1, 256, 256, width, width))
    tiled = [launch for launch in gpu.launches if launch.matrix_instructions]
    assert not any(launch.conflicts for launch in gpu.launches)
    assert all(launch.bytes_used == launch.sectors * SECTOR for launch in tiled)
    # Two products forward, three for the queries, and four for the keys and values. None twice.
    each = 256 * 256 * width // (16 * 8 * 16)
    assert [launch.matrix_instructions for launch in tiled] == [2 * each, 3 * each, 4 * each]


def test_masked_tiles_are_skipped_both_ways():
    everything(gpu := CountingEmulator(), heads(1, 1, 1024, 1024, 8, 8), causal=True, window=64)
    found = [launch.matrix_instructions for launch in gpu.launches if launch.matrix_instructions]
    each = (8 * 3 - 1) * (128 * 64 * 64 // (16 * 8 * 16))  # Each block of rows meets three tiles.
    assert found == [2 * each, 3 * each, 4 * each]


def test_a_call_repeats_to_the_bit_in_any_order_of_threads():
    for shape in SHAPES[0], SHAPES[4]:
        first, *others = (everything(Emulator(order=order), heads(*shape)) for order in ORDERS)
        assert all(other == first for other in others)


@pytest.mark.parametrize("width", [16, 128, 136])
def test_nothing_under_a_mask_changes_a_bit(width):
    arrays = heads(2, 1, 50, 90, width, width)
    clean = everything(GPU, arrays, causal=True)
    arrays["k"][:, :, 50:], arrays["v"][:, :, 50::2], arrays["v"][:, :, 51::2] = (
        np.nan,
        np.nan,
        np.inf,
    )
    assert everything(GPU, arrays, causal=True) == clean


def test_a_bad_value_reaches_exactly_the_rows_that_see_it():
    arrays = heads(1, 1, 150, 150, 16, 16)
    arrays["v"][0, 0, 100, 4] = np.inf
    value, _ = OnGpu(tvmops.attention, GPU).value_and_grad(**arrays, wrt=(0, 1, 2), causal=True)
    assert np.isposinf(value[0, 0, 100:, 4]).all() and (~np.isfinite(value)).sum() == 50


@tvmops.operator(x="n d", y="m d")
def best_match(x, y):
    (n, d), m = x.shape, y.shape[0]
    dots = te.compute((n, m), lambda i, j: over(te.sum, d, lambda a: x[i, a] * y[j, a]))
    return te.compute((n,), lambda i: over(te.max, m, lambda j: dots[i, j]))


def test_a_maximum_finds_its_ties_again_with_the_axes_swapped():
    x, y = normal(70, 40).astype(BFLOAT16), normal(45, 40, seed=1).repeat(2, 0).astype(BFLOAT16)
    found, expected = (
        op.value_and_grad(x, y, wrt=(0, 1))[1] for op in (OnGpu(best_match, GPU), best_match)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("seed", [thorough(seed) for seed in range(0, 24, 2)])
def test_random_chains_on_tensor_cores(seed):
    recipe = Recipe.of(seed)
    operator = recipe.operator()
    for sizes in (5, 7), (70, 65, 72, 136), (140, 100, 16, 8):
        arrays = (a.astype(BFLOAT16) if a.dtype.kind == "f" else a for a in recipe.inputs(*sizes))
        inputs = dict(zip(operator._names, arrays, strict=True))
        assert max(errors(OnGpu(operator, GPU), operator, inputs, {}).values()) <= 1


@pytest.mark.thorough
def test_a_long_row_of_equal_terms_keeps_its_digits():
    q, k, v = (
        np.ones((1, 1, 1, 4), "f"),
        np.zeros((1, 1, 10**6, 4), "f"),
        np.full((1, 1, 10**6, 4), 0.1, "f"),
    )
    np.testing.assert_allclose(OnGpu(tvmops.attention, GPU)(q, k, v), 0.1, rtol=1e-6)


def test_too_little_shared_memory_is_a_typed_error_before_any_launch():
    with pytest.raises(tvmops.UnavailableError, match=r"tiles need \d+ bytes of shared memory"):
        everything(gpu := CountingEmulator(48 << 10), heads(*SHAPES[0]))
    assert not gpu.launches


def test_memory_is_linear_and_tiles_fit_the_smallest_chip():
    variant = plain_variant(tvmops.attention._signature, "bfloat16", {}, {})
    program = tvmops.attention._program(replace(variant, gradients=("q", "k", "v")), waits=False)
    description = cuda_codegen.source(program)[1]
    for length, width in itertools.product((2**10, 2**14, 2**18), (64, 128, 512)):
        sizes = {
            "batch": 1,
            "heads": 4,
            "groups": 2,
            "queries": length,
            "keys": length,
            "width": width,
            "value_width": width,
        }
        known = {f"#{name}": size for name, size in sizes.items()} | {
            "@inner": 1,
            SHARED_LIMIT: 97 << 10,
        }
        planned = description.for_sizes(known | {"causal": 1, "window": 2**62})
        assert max(step.shared_bytes for step in planned.steps) <= 99 << 10
        assert planned.workspace_bytes <= (64 << 20) + 3 * (4 * length * width * 4)
