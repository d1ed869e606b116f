"""The attention drop-in beside PyTorch's own, and the built-ins that are chains."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import NO_TORCH, NO_TVM, run_python
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch_cases import gradients, randn

import tvmops
from tvmops import InvalidArgumentError
from tvmops.torch import scaled_dot_product_attention as ours


def arrays(*shapes):
    return [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_like_pytorch(*inputs, **options):
    def exact(*given):
        wide = (x.double() if x.is_floating_point() else x for x in given)
        return F.scaled_dot_product_attention(*wide, **options).float()

    assert_close(
        gradients(lambda *given: ours(*given, **options), *inputs), gradients(exact, *inputs)
    )


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 3, 70, 8), (2, 3, 90, 8), (2, 3, 90, 5)), {}),
        (((2, 3, 70, 8), (2, 3, 90, 8), (2, 3, 90, 5)), {"is_causal": True}),
        (((1, 2, 90, 8), (1, 2, 7, 8), (1, 2, 7, 5)), {"is_causal": True, "scale": -0.7}),
        (((1, 2, 9, 8),) * 3, {"scale": 0.0}),
        (((9, 8), (7, 8), (7, 3)), {}),
        (((4, 9, 8), (4, 7, 8), (4, 7, 3)), {"is_causal": True}),
        (((2, 3, 2, 9, 8), (2, 1, 2, 7, 8), (3, 1, 7, 3)), {}),
        (((1, 1, 9, 8), (2, 3, 7, 8), (2, 3, 7, 3)), {}),
        (((2, 6, 9, 8), (2, 2, 7, 8), (2, 2, 7, 3)), {"enable_gqa": True}),
        (((2, 6, 9, 8), (2, 2, 7, 8), (2, 3, 7, 3)), {"enable_gqa": True, "is_causal": True}),
        (((0, 2, 9, 8),) * 3, {}),
        (((1, 2, 9, 8), (1, 2, 0, 8), (1, 2, 0, 3)), {}),
    ],
)
def test_shapes_and_options(shapes, options):
    assert_like_pytorch(*arrays(*shapes), **options)


@pytest.mark.parametrize("kind", ["bool", pytest.param("float", marks=pytest.mark.thorough)])
def test_masks_broadcast(kind):
    inputs = arrays((2, 3, 70, 8), (2, 3, 130, 8), (2, 3, 130, 5))
    for shape in (70, 130), (3, 70, 130), (2, 1, 1, 130), (2, 3, 70, 1), (2, 3, 70, 130):
        mask = randn(*shape, seed=5)
        mask[..., 64:128] = mask[..., 3:4, :] = -math.inf  # Whole tiles, and a whole query.
        assert_like_pytorch(*inputs, mask > -1 if kind == "bool" else mask)


def test_transposed_heads_and_autocast():
    inputs = [x.transpose(1, 2) for x in arrays(*[(2, 40, 3, 8)] * 3)]
    assert_like_pytorch(*inputs, is_causal=True)
    with torch.autocast("cpu"):
        assert_close(ours(*inputs), F.scaled_dot_product_attention(*inputs), atol=0.02, rtol=0.02)


def test_autocast_narrows_a_float_mask_so_that_the_lowest_number_hides_a_row():
    inputs, mask = arrays(*[(2, 3, 9, 8)] * 3), torch.full((9, 9), torch.finfo().min).triu()
    with torch.autocast("cpu"):
        found, expected = ours(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask)
    assert not found[:, :, 0].any()
    assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("describe", [causal_upper_left, causal_lower_right])
def test_a_mask_that_is_only_described(describe):
    assert_like_pytorch(*arrays((1, 2, 5, 8), *[(1, 2, 9, 8)] * 2), attn_mask=describe(5, 9))


def test_dropout_keeps_the_same_weights_in_both_passes():
    q, k, v = arrays(*[(2, 2, 70, 70)] * 3)

    def seeded(*given, p=0.25):
        torch.manual_seed(0)
        return ours(*given, dropout_p=p, is_causal=True)

    def plain(q, k, v):
        weights = F.scaled_dot_product_attention(q, k, eye, is_causal=True)
        return (weights * kept / 0.75) @ v

    eye = torch.eye(70).expand_as(v)
    kept = seeded(q, k, eye) > 0
    assert abs(kept.sum() / (4 * 70 * 71 / 2) - 0.75) < 0.02
    assert not (kept == (ours(q, k, eye, dropout_p=0.25, is_causal=True) > 0)).all()
    assert_close(gradients(seeded, q, k, v), gradients(plain, q, k, v))
    value, slopes = gradients(lambda *x: seeded(*x, p=1.0), q, k, v)
    assert not any(x.any() for x in (value, *slopes))


def test_a_window_hides_nan():
    q, k, v = arrays(*[(1, 2, 200, 8)] * 3)
    behind = torch.arange(200)[:, None] - torch.arange(200)
    for causal in False, True:
        mask = (behind.abs() < 30) & ((behind >= 0) | (not causal))
        expected = F.scaled_dot_product_attention(q, k, v, mask)
        bad = [x.index_fill(2, torch.tensor([100]), math.nan) for x in (k, v)]
        found = tvmops.attention(q, *bad, causal=causal, window=30)
        assert_close(found[:, :, ~mask[:, 100]], expected[:, :, ~mask[:, 100]])
        assert found[:, :, mask[:, 100]].isnan().all()


def test_what_is_refused():
    q, k = arrays((2, 4, 9, 8), (2, 2, 7, 8))
    with pytest.raises(InvalidArgumentError, match=r"dropout_p is 1\.1"):
        ours(q, q, q, dropout_p=1.1)
    with pytest.raises(InvalidArgumentError, match="pass enable_gqa=True"):
        ours(q, k, k)
    with pytest.raises(InvalidArgumentError, match="must be a multiple"):
        tvmops.attention(q[:, :3], k, k)
    with pytest.raises(InvalidArgumentError, match="window must be at least 1"):
        tvmops.attention(q, k, k, window=0)
    with pytest.raises(InvalidArgumentError, match="mask is int64, but must be bool, float32"):
        tvmops.attention(q, k, k, torch.ones(9, 7, dtype=torch.int64))


def test_a_cached_call_needs_no_tvm():
    x = np.ones((1, 1, 2, 3), np.float32)
    tvmops.attention(x, x, x)
    call = "x = np.ones((1, 1, 2, 3), 'f'); print(tvmops.attention(x, x, x, causal=True).sum())"
    assert run_python(NO_TVM, NO_TORCH, "import numpy as np, tvmops", call) == "6.0"


def test_an_ignored_row_gives_and_takes_nothing():
    hidden, matrix = (x.numpy() for x in arrays((70, 8), (300, 8)))
    labels = np.where(np.arange(70) < 65, -100, 7)
    clean = tvmops.linear_log_probs.value_and_grad(hidden[65:], matrix, labels[65:], wrt=(0, 1))
    hidden[:65] = np.nan
    values, (d_hidden, d_matrix) = tvmops.linear_log_probs.value_and_grad(
        hidden, matrix, labels, wrt=(0, 1)
    )
    assert not any(array[:65].any() for array in (*values, d_hidden))
    assert_close((values[0][65:], values[1][65:], d_hidden[65:], d_matrix), (*clean[0], *clean[1]))
    with pytest.raises(InvalidArgumentError, match="300"):
        tvmops.linear_log_probs.value_and_grad(hidden, matrix, labels * 0 + 300, wrt=(0, 1))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["attention", "linear_log_probs", "linear_distillation"])
def test_every_variant_passes_the_checker(name):
    tvmops.check_operator(getattr(tvmops, name))
