"""Attention's tiles on a GPU, against the CPU's kernels. They need neither PyTorch nor CuPy."""

import numpy as np
import pytest

from tvmops.check.on_gpu import OnGpu
from tvmops.runtime.dtypes import numpy_type

# Heads, groups, queries, keys and widths: one slab, two, chunks, misaligned rows, and parts.
SHAPES = [
    (2, 1, 300, 300, 64, 64),
    (1, 1, 140, 150, 128, 128),
    (1, 1, 70, 70, 136, 200),
    (2, 2, 33, 65, 7, 70),
    (1, 1, 2, 600, 64, 64),
]
# Of the largest element: a few roundings of the type, or the accuracy of float32's sums.
LIMITS = {"bfloat16": 2**-6, "float32": 2e-5}


@pytest.fixture
def attention(kernels, gpu):
    return OnGpu(kernels.attention, gpu)


def heads(dtype, count, groups, n, m, d, e):
    rng = np.random.default_rng(0)
    shapes = (count, n, d), (groups, m, d), (groups, m, e), (count, n, e)
    arrays = (rng.normal(size=(1, *shape)).astype(numpy_type(dtype)) for shape in shapes)
    return dict(zip(("q", "k", "v", "upstream"), arrays, strict=True))


def everything(operator, arrays, **options):
    value, gradients = operator.value_and_grad(**arrays, wrt=(0, 1, 2), **options)
    return [array.astype(float) for array in (value, *gradients)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", LIMITS)
def test_results_match_the_cpu_s_and_repeat_to_the_bit(attention, kernels, dtype, shape):
    arrays, options = heads(dtype, *shape), {"causal": shape[2] > 2}
    found, again, expected = (
        everything(op, arrays, **options) for op in (attention, attention, kernels.attention)
    )
    np.testing.assert_equal(found, again)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=LIMITS[dtype] * np.abs(theirs).max())


@pytest.mark.parametrize("dtype", LIMITS)
def test_nothing_under_a_mask_changes_a_bit(attention, dtype):
    arrays = heads(dtype, 2, 1, 50, 90, 64, 64)
    clean = everything(attention, arrays, causal=True)
    arrays["k"][:, :, 50:], arrays["v"][:, :, 50:] = np.nan, np.inf
    np.testing.assert_equal(everything(attention, arrays, causal=True), clean)
