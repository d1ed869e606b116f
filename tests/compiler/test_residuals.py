"""The backward pass reads the products that the forward pass kept."""

import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, normal, over

import tvmops
from tvmops import te


def product(x, w):
    def element(r, c):
        return over(te.sum, x.shape[1], lambda k: x[r, k] * w[k, c])

    return te.compute((x.shape[0], w.shape[1]), element, "product")


@tvmops.operator(x="rows a", w="a b", v="b c")
def mlp(x, w, v):
    hidden = product(x, w)
    return product(te.compute(hidden.shape, lambda r, b: te.tanh(hidden[r, b])), v)


def reference(x, w, v):
    return torch.tanh(x @ w) @ v


ARRAYS = normal(5, 7), normal(7, 9), normal(9, 3)


def tensors():
    return [torch.tensor(array, requires_grad=True) for array in ARRAYS]


def gradients(function, pack=lambda t: t):
    given = tensors()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        value = function(*given)
    return torch.autograd.grad(value, given, torch.tensor(normal(5, 3)))


def test_one_call_gives_the_value_and_gradients(on_target):
    assert_like_torch(on_target(mlp), reference, *ARRAYS)


def test_a_pullback_serves_many_upstreams():
    value, pullback = mlp.vjp(*ARRAYS, wrt=(0, 1, 2))
    assert_close(value, reference(*tensors()).detach())
    for seed in range(2):
        upstream = normal(5, 3, seed=seed)
        _, wanted = mlp.value_and_grad(*ARRAYS, wrt=(0, 1, 2), upstream=upstream)
        for found, exact in zip(pullback(upstream), wanted, strict=True):
            np.testing.assert_array_equal(found, exact)


def test_the_backward_pass_does_not_compute_the_product_again():
    *_, of_v = gradients(mlp, lambda t: torch.zeros_like(t) if t.shape == (5, 9) else t)
    assert not of_v.any()


@pytest.mark.parametrize("pack", [lambda t: t, lambda t: t.T.contiguous().T], ids=["same", "moved"])
def test_autograd_with_a_hook_on_saved_tensors(pack):
    for found, exact in zip(gradients(mlp, pack), gradients(reference), strict=True):
        assert_close(found, exact)


def test_a_table_of_scores_is_not_kept():
    given, kept = [torch.randn(*s, requires_grad=True) for s in ((99, 2), (2, 99), (99, 2))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        value = mlp(*given)
    assert kept == [tensor.shape for tensor in given]
    found, exact = (torch.autograd.grad(v.sum(), given[0])[0] for v in (value, reference(*given)))
    assert_close(found, exact, 1e-4)


def test_a_bundle_keeps_them_too(tmp_path, command):
    options = "--target", "native", "--dtype", "float64"
    assert not command("build", f"{__file__}:mlp", "-o", tmp_path, *options)[0]
    loaded = tvmops.load(tmp_path).mlp
    for found, exact in zip(gradients(loaded), gradients(reference), strict=True):
        assert_close(found, exact)
