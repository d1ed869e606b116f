"""A repeated small call skips the general path, and must not show it."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_cases import CALLS, gradients, labels_for, randn

import tvmops
from tvmops import InvalidArgumentError
from tvmops import softmax_with_cross_entropy as loss

X, LABELS = randn(6, 37), labels_for(6)


def is_short(value):
    return "Small" in value.grad_fn.name()


@pytest.mark.parametrize("name", [name for name in CALLS if name != "linear_cross_entropy"])
def test_a_repeated_call_gives_pytorchs_results(name):
    ours, theirs, inputs = CALLS[name]
    for _ in range(2):
        given = [x.requires_grad_(x.is_floating_point()) for x in inputs(7)]
        value, leaves = ours(*given), [x for x in given if x.requires_grad]
        found = torch.autograd.grad(value.sum(), leaves)
        assert_close(found, torch.autograd.grad(theirs(*given).sum(), leaves), atol=1e-5, rtol=1e-5)
        assert_close(gradients(ours, *given), gradients(theirs, *given))
    keeps_residuals = name in ("attention", "linear_log_probs", "linear_distillation")
    assert is_short(value) != keeps_residuals


@pytest.fixture
def x():
    """A leaf on which the shortcut has been made."""
    x = X.clone().requires_grad_()
    loss(x, LABELS)
    assert is_short(loss(x, LABELS))
    return x


def test_other_layouts_of_the_same_shape(x):
    expected = gradients(loss, x, LABELS)
    unaligned = torch.frombuffer(bytearray(1 + X.nbytes), dtype=X.dtype, offset=1).view_as(X)
    for other in X.T.contiguous().T, (-X)._neg_view(), unaligned.copy_(X):
        assert_close(gradients(loss, other, LABELS), expected, rtol=0, atol=0)


def test_modes_and_options_are_told_apart(x):
    with torch.no_grad():
        assert not loss(x, LABELS).requires_grad
    assert not loss(X, LABELS).requires_grad
    assert loss(x, LABELS, z_loss=1) > loss(x, LABELS, label_smoothing=1) != loss(x, LABELS)
    with pytest.raises(InvalidArgumentError, match="z_loss is True"):
        loss(x, LABELS, z_loss=True)
    a, b = randn(3), randn(3, seed=1)
    for _ in range(2):
        assert_close(tvmops.prelu(alpha=a, x=b), tvmops.prelu(b, a))
        assert_close(tvmops.prelu(a, a), torch.where(a > 0, a, a * a))
        assert_close(tvmops.prelu(a, b), torch.where(a > 0, a, a * b))


def test_one_tensor_twice_beside_numbers():
    def mix(a, b, c, d):
        return a * c + b * d

    for other in X, X, X + 1:
        assert_close(tvmops.transform(mix, X, other, 10.0, 100.0), 10 * X + 100 * other)


def test_a_kept_call_is_still_transformed(x):
    def derivatives(f):
        scales, once = torch.tensor([1.0, 2.0]), f(x, LABELS)
        batched = torch.autograd.grad(f(x, LABELS), x, scales, is_grads_batched=True)
        mapped = torch.vmap(lambda u: torch.autograd.grad(once, x, u, retain_graph=True))(scales)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, X), LABELS)).tangent
        (first,) = torch.autograd.grad(f(x, LABELS), x, create_graph=True)
        return batched, mapped, tangent, torch.autograd.grad(first, x, X)

    assert_close(derivatives(loss), derivatives(torch.nn.functional.cross_entropy))


def test_the_same_refusals(x):
    with pytest.raises(InvalidArgumentError, match=r"labels\[0\] is 37"):
        loss(x, LABELS + 37)
    with pytest.raises(InvalidArgumentError, match="sparse"):
        loss(X.to_sparse().requires_grad_(), LABELS)
    assert loss(x.to("meta"), LABELS.to("meta")).is_meta


def test_inputs_that_are_swapped_before_the_backward_pass(x):
    (expected,) = torch.autograd.grad(loss(x, LABELS), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        value = loss(x, LABELS)
    assert_close(torch.autograd.grad(value, x)[0], expected)
    value = loss(x, LABELS)
    x.data = torch.zeros(1, 37)
    with pytest.raises(InvalidArgumentError, match=r"has shape \(1, 37\), but had shape \(6, 37\)"):
        value.backward()
