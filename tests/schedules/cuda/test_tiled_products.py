"""CUDA's rule for products, under emulation."""

import functools
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from contractions import conv1d, conv_transpose1d, einsum
from declaring import assert_like_torch, normal, over
from schedule_tools import ScheduledForCuda

import tvmops
from tvmops import te
from tvmops.check.compare import errors
from tvmops.check.emulator import ORDERS, Emulator
from tvmops.check.emulator.traffic import SECTOR, CountingEmulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.oracles import oracle_for
from tvmops.frontend.sources import find
from tvmops.schedules.knobs import CUDA

BFLOAT16 = ml_dtypes.bfloat16
GPU = Emulator()
EXAMPLES = Path(__file__).parents[3] / "examples"
PRODUCTS = {equation: einsum(equation) for equation in ("ik,kj->ij", "ki,jk->ij", "ik,jk->ji")}
PRODUCT = PRODUCTS["ik,kj->ij"]
LARGE_TILES = {"product.rows": 128}  # Any setting makes them run, however few they are.
# Tiles whole and ragged, misaligned rows, parts, few rows, few columns, tiny, and empty.
SHAPES = [
    (128, 64, 128),
    (136, 72, 200),
    (70, 33, 91),
    (20, 2000, 24),
    (5, 520, 264),
    (150, 77, 3),
    (3, 4, 5),
    (20, 0, 20),
    (0, 9, 20),
]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def operands(equation, sizes, dtype):
    sizes = dict(zip("ikj", sizes, strict=True))
    return [
        normal(*map(sizes.get, axes), seed=n).astype(dtype)
        for n, axes in enumerate(equation[:5].split(","))
    ]


def assert_product(equation, found, a, b):
    a, b = a.astype(float), b.astype(float)
    exact, terms = np.einsum(equation, a, b), np.einsum(equation, np.abs(a), np.abs(b))
    rounding = float(ml_dtypes.finfo(found.dtype).eps) / 2
    limit = (
        (1e-12 if found.dtype == float else 2e-5) * terms
        + rounding * np.abs(exact)
        + 1e-7 * (found.dtype == np.float16)
    )
    assert (np.abs(found - exact) <= limit).all()


@pytest.mark.parametrize(
    ("equation", "dtype"),
    [
        ("ik,kj->ij", BFLOAT16),
        ("ki,jk->ij", np.float16),
        ("ik,kj->ij", np.float32),
        ("ki,jk->ij", np.float64),
        thorough("ik,jk->ji", BFLOAT16),
        thorough("ki,jk->ij", np.float32),
        thorough("ik,kj->ij", np.float64),
    ],
)
def test_each_method_and_layout(equation, dtype):
    operator = OnGpu(PRODUCTS[equation], GPU)
    for sizes in SHAPES:
        a, b = operands(equation, sizes, dtype)
        assert_product(equation, operator(a, b), a, b)


def settings_of(seed):
    rng = random.Random(seed)
    return {f"product.{knob}": rng.choice(values) for knob, values in CUDA["product"].items()}


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        (LARGE_TILES, BFLOAT16),
        (settings_of(0), np.float32),
        *(
            thorough(settings_of(n), (BFLOAT16, np.float16, np.float64)[n % 3])
            for n in range(1, 13)
        ),
    ],
)
def test_large_tiles_have_no_conflicts_and_read_whole_sectors(settings, dtype):
    operator = OnGpu(ScheduledForCuda(PRODUCT, settings), gpu := CountingEmulator())
    for sizes in (256, 128, 256), (136, 72, 200), (70, 33, 91):
        a, b = operands("ik,kj->ij", sizes, dtype)
        assert_product("ik,kj->ij", operator(a, b), a, b)
    whole = gpu.launches[0]
    assert whole.shared_accesses and not any(launch.conflicts for launch in gpu.launches)
    assert whole.bytes_used == whole.sectors * SECTOR > 0
    assert whole.matrix_instructions == (256 * 128 * 256 // (16 * 8 * 16) if a.itemsize == 2 else 0)
    if settings is LARGE_TILES:
        assert whole.bytes_used == 2 * (2 * 256 * 128 * a.itemsize)


@pytest.mark.parametrize("equation", ["ik,kj->ij", thorough("ik,jk->ji")])
def test_beside_a_few_rows_the_matrix_is_read_once(equation):
    a, b = operands(equation, (4, 1024, 256), BFLOAT16)
    OnGpu(PRODUCTS[equation], gpu := CountingEmulator())(a, b)
    first = gpu.launches[0]
    assert first.bytes_used == first.sectors * SECTOR and not first.shared_accesses
    assert (np.unique(first.loads, return_counts=True)[1] == 1).sum() == b.nbytes // 16


def test_views_are_read_where_they_lie():
    operator, (a, b) = OnGpu(PRODUCT, GPU), operands("ik,kj->ij", (72, 80, 96), BFLOAT16)
    for x, y in (
        (a[:, 1:65], b[:64, 8:]),
        (a[::2, 8:71], b[::-1][:63, 3:]),
        (a[:, :61], b[:61, :61]),
    ):
        assert operator(x, y).tobytes() == operator(x.copy(), y.copy()).tobytes()


def test_a_split_sum_has_the_same_bits_in_any_order_of_threads():
    a, b = operands("ik,kj->ij", (20, 3000, 24), np.float32)
    assert len({OnGpu(PRODUCT, Emulator(order=order))(a, b).tobytes() for order in ORDERS}) == 1


@pytest.mark.parametrize(("m", "k", "n"), [(1, 10**6, 1), (9, 10**5, 9), thorough(9, 10**6, 9)])
def test_long_sums_of_equal_terms_keep_their_accuracy(m, k, n):
    a, b = np.full((m, k), 0.1, np.float32), np.full((k, n), 0.7, np.float32)
    assert_product("ik,kj->ij", OnGpu(PRODUCT, GPU)(a, b), a, b)


@pytest.mark.parametrize(("limit", "takes_tiles"), [(40 << 10, True), (8 << 10, False)])
def test_a_chip_with_little_shared_memory_gets_a_smaller_schedule(limit, takes_tiles):
    a, b = operands("ik,kj->ij", (136, 72, 200), BFLOAT16)
    operator = OnGpu(ScheduledForCuda(PRODUCT, LARGE_TILES), gpu := CountingEmulator(limit))
    assert_product("ik,kj->ij", operator(a, b), a, b)
    assert bool(gpu.launches[0].matrix_instructions) == takes_tiles


@pytest.mark.parametrize("operator", [conv1d, conv_transpose1d], ids=lambda op: op.__name__)
def test_windows(operator):
    reference = getattr(F, operator.__name__)
    for channels, filters, stride, padding, dilation in (
        (17, 19, 1, 2, 1),
        (40, 3, 2, 1, 3),
        (9, 70, 3, 0, 1),
    ):
        pair = (filters, channels) if operator is conv1d else (channels, filters)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        assert_like_torch(
            OnGpu(operator, GPU),
            reference,
            normal(2, channels, 45) / 8,
            normal(*pair, 3),
            **options,
        )


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{}, LARGE_TILES])
def test_grouped_convolutions(settings):
    operator = OnGpu(ScheduledForCuda(find(f"{EXAMPLES}/conv2d.py:conv2d"), settings), GPU)
    for groups, share, filters, stride in (1, 9, 20, 1), (2, 10, 11, 2), (12, 1, 1, 1):
        arrays = normal(2, groups * share, 9, 14), normal(groups * filters, share, 3, 2)
        assert_like_torch(
            operator, F.conv2d, *arrays, stride=stride, padding=1, dilation=1, groups=groups
        )


def test_an_infinite_weight_does_not_meet_a_term_that_is_left_out():
    x, weight = normal(2, 24, 40), normal(20, 24, 3)
    weight[0, 0, 0] = np.inf
    options = {"wrt": (0, 1), "upstream": normal(2, 20, 40), "padding": 1}
    (found, found_gradients), (value, gradients) = (
        op.value_and_grad(x, weight, **options) for op in (OnGpu(conv1d, GPU), conv1d)
    )
    assert np.isfinite(value[:, 0, 0]).all()
    for ours, expected in zip((found, *found_gradients), (value, *gradients), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-11)


@tvmops.operator(a="m k", b="k n", scale="n")
def curved(a, b, scale):
    def element(i, j):
        return over(te.sum, a.shape[1], lambda k: te.exp(a[i, k]) * (b[k, j] * scale[j]))

    return te.compute((a.shape[0], b.shape[1]), element)


@pytest.mark.parametrize("settings", [LARGE_TILES, thorough({})])
def test_an_operand_beyond_float16_does_not_spoil_a_result_within_it(settings):
    a, b = operands("ik,kj->ij", (40, 50, 24), np.float16)
    a[3, 7], scale = 14, np.full(24, 2**-8, np.float16)
    found = OnGpu(ScheduledForCuda(curved, settings), gpu := CountingEmulator())(a, b, scale)
    exact = curved(*(x.astype(float) for x in (a, b, scale)))
    np.testing.assert_allclose(found, exact, rtol=2e-3, atol=2e-4)
    assert gpu.launches and not any(launch.matrix_instructions for launch in gpu.launches)


def test_an_input_of_float32_is_not_rounded():
    a, b = np.ones((20, 16), BFLOAT16), np.full((16, 20), 1 + 2**-12, np.float32)
    b[8:] = -1
    assert (OnGpu(PRODUCT, GPU)(a, b) == 8 * 2**-12).all()


@pytest.mark.parametrize("name", ["linear_gelu", thorough("gated_mlp"), thorough("int8_linear")])
def test_prologues_and_epilogues_stay_within_the_checker_s_limits(name):
    declared = find(f"{EXAMPLES}/{name}.py:{name}")
    shapes = {
        spec.name: [40 if a == "*rows" else 24 + 8 * (len(a) % 3) for a in spec.axes]
        for spec in declared._signature.inputs
    }
    inputs = {n: normal(*shape, seed=len(n)).astype(BFLOAT16) for n, shape in shapes.items()}
    inputs |= {"weight": (inputs["weight"] * 30).astype(np.int8)} if name == "int8_linear" else {}
    placed = OnGpu(ScheduledForCuda(declared, LARGE_TILES), GPU)
    assert max(errors(placed, declared, inputs, {}).values()) <= 1


def test_a_term_with_no_two_sides():
    @tvmops.operator(a="m d", b="n d")
    def distances(a, b):
        def element(i, j):
            return over(te.sum, a.shape[1], lambda k: te.abs(a[i, k] - b[j, k]))

        return te.compute((a.shape[0], b.shape[0]), element)

    for m, n, d in (5, 70, 3), (67, 2, 300):
        arrays = normal(m, d), normal(n, d, seed=1)
        assert_like_torch(OnGpu(distances, GPU), functools.partial(torch.cdist, p=1), *arrays)


def test_a_dear_operand_with_several_axes_is_worked_out_once():
    @tvmops.operator(a="batch m m m", b="batch m m n")
    def squashed(a, b):
        k, l_ = (te.reduce_axis((0, a.shape[1])) for _ in range(2))
        shape = *a.shape[:2], b.shape[3]
        return te.compute(
            shape, lambda t, i, j: te.sum(te.tanh(a[t, k, l_, i]) * b[t, k, l_, j], [k, l_])
        )

    a, b = normal(2, 11, 11, 11), normal(2, 11, 11, 30)
    found = OnGpu(ScheduledForCuda(squashed, LARGE_TILES), gpu := CountingEmulator())(a, b)
    np.testing.assert_allclose(found, np.einsum("tkli,tklj->tij", np.tanh(a), b), atol=1e-12)
    assert len(gpu.launches) == 2


def test_an_operand_too_small_for_float16_keeps_its_digits():
    @tvmops.operator(x="n k", g="k", w="o k")
    def scaled(x, g, w):
        k = te.reduce_axis((0, x.shape[1]))
        shape = (x.shape[0], w.shape[0])
        return te.compute(shape, lambda i, o: te.sum(x[i, k] * g[k] * w[o, k], axis=k))

    x, g = np.full((40, 64), 2**-14, np.float16), np.full(64, 2**-14, np.float16)
    w = np.full((48, 64), 2**14, np.float16)
    np.testing.assert_array_equal(OnGpu(scaled, GPU)(x, g, w), np.full((40, 48), 2**-8))


@pytest.mark.parametrize(("hidden", "is_chain"), [(32, False), (40, True)])
def test_the_checker_allows_for_tf32_only_in_a_chain(hidden, is_chain):
    """A layer's activations are stored, unless there are over 8 for each input."""

    @tvmops.operator(x="n k", first="h k", second="o h")
    def layers(x, first, second):
        (n, k), (o, h) = x.shape, second.shape
        z = te.compute((n, h), lambda i, j: over(te.sum, k, lambda a: x[i, a] * first[j, a]))
        return te.compute(
            (n, o), lambda i, c: over(te.sum, h, lambda j: te.sigmoid(z[i, j]) * second[c, j])
        )

    shapes = {"x": (20, 4), "first": (hidden, 4), "second": (24, hidden)}
    inputs = {name: np.abs(normal(*shape)).astype(np.float16) for name, shape in shapes.items()}
    case = (oracle := oracle_for(layers)).case(inputs, {}, lambda *_: 1.0)
    added = (oracle.on_gpu(case).value.limit - case.value.limit) / case.value.value
    assert (added > 2**-12).all() if is_chain else (added < 2**-16).all()
    assert max(errors(OnGpu(layers, GPU), layers, inputs, {}).values()) <= 1


def test_the_checker_takes_a_square_for_a_computed_operand():
    @tvmops.operator(x="n k", w="o k")
    def squares(x, w):
        def element(i, o):
            return over(te.sum, x.shape[1], lambda k: x[i, k] * x[i, k] * w[o, k])

        return te.compute((x.shape[0], w.shape[0]), element)

    x, w = operands("ik,jk->ij", (70, 64, 70), BFLOAT16)
    assert max(errors(OnGpu(squares, GPU), squares, {"x": x, "w": w}, {}).values()) <= 1
