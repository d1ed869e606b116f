"""Every operator on CPU tensors, under autograd."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_cases import CALLS, gradients, randn, te

import tvmops
from tvmops import InvalidArgumentError, UnavailableError, UnsupportedError
from tvmops import softmax_with_cross_entropy as loss
from tvmops.ops import BUILT_IN

LABELS = torch.tensor([3, 0, 36, -100, 7, 20])


def test_every_built_in_has_a_call():
    assert set(BUILT_IN) <= set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_pytorchs(name):
    ours, theirs, inputs = CALLS[name]
    assert_close(gradients(ours, *inputs(6)), gradients(theirs, *inputs(6)))


def test_a_bundles_operators(library_folder):
    kernels, (_, theirs, inputs) = tvmops.load(library_folder), CALLS["rms_norm"]
    assert_close(gradients(kernels.rms_norm, *inputs(6)), gradients(theirs, *inputs(6)))


def test_nothing_is_copied_and_only_the_inputs_are_kept(monkeypatch):
    made, saved, empty = [], [], torch.empty

    def recording(*args, **kwargs):
        made.append(weakref.ref(tensor := empty(*args, **kwargs)))
        sizes.append(tensor.numel())
        return tensor

    x, sizes = randn(60, 37).requires_grad_(), []
    labels = LABELS.repeat(10)
    monkeypatch.setattr(torch, "empty", recording)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        value = loss(x, labels)
    assert set(sizes) == {1}
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), labels.data_ptr()]
    value.backward()
    assert sizes.count(x.numel()) == 1

    strided = randn(60, 74).requires_grad_()[:, ::2]
    made.clear()
    value = loss(strided, labels)
    assert [id(tensor()) for tensor in made if tensor() is not None] == [id(value)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_that_record_nothing(mode):
    x = randn(6, 37).requires_grad_()
    with mode():
        value = loss(x, LABELS)
    assert not value.requires_grad
    assert_close(value, F.cross_entropy(x, LABELS))


@pytest.mark.parametrize("name", ["softmax_with_cross_entropy", "linear_cross_entropy"])
class TestLosses:
    def test_retain_graph(self, name):
        ours, theirs, inputs = CALLS[name]
        x, *rest = inputs(6)
        value = ours(x.requires_grad_(), *rest)
        (3 * value).backward(retain_graph=True)
        (5 * value).backward()
        assert_close(x.grad, torch.autograd.grad(8 * theirs(x, *rest), x)[0])
        with pytest.raises(RuntimeError, match="second time"):
            value.backward()

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, name, reentrant):
        ours, theirs, inputs = CALLS[name]
        x, *rest = inputs(6)
        x.requires_grad_()
        checkpoint(lambda x: ours(x.sin(), *rest), x, use_reentrant=reentrant).backward()
        assert_close(x.grad, torch.autograd.grad(theirs(x.sin(), *rest), x)[0])

    @pytest.mark.parametrize("changed", [0, -1])
    def test_a_change_in_place_raises(self, name, changed):
        ours, _, inputs = CALLS[name]
        given = list(inputs(6))
        given[0] = given[0].requires_grad_() * 1
        value = ours(*given)
        given[changed].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()

    def test_a_second_derivative(self, name):
        ours, theirs, inputs = CALLS[name]
        x, *rest = inputs(6)

        def curvature(f):
            (first,) = torch.autograd.grad(f(x, *rest), x, create_graph=True)
            return torch.autograd.grad((first * x).sum(), x)

        x.requires_grad_()
        assert_close(curvature(ours), curvature(theirs))


def test_a_scaled_float16_loss_keeps_small_gradients():
    x, labels, scale = randn(512, 300).half(), torch.arange(512) % 300, 2.0**16
    (found,) = torch.autograd.grad(loss(x.requires_grad_(), labels) * scale, x)
    wide = x.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(F.cross_entropy(wide, labels), wide)
    assert exact.abs().min() < 2**-23
    assert_close(found.double(), exact * scale, rtol=1e-3, atol=0)


def test_a_constant_that_changes_before_the_backward_pass():
    x = y = randn(5).requires_grad_()
    for k in 2.0, 3.0:
        y = tvmops.transform(lambda a: a * k, y)  # noqa: B023
    y.sum().backward()
    assert_close(x.grad, torch.full((5,), 6.0))


def test_a_large_result_is_an_ordinary_tensor():
    x = torch.arange(9_000_000.0)
    assert (result := tvmops.scale(x, factor=2.0)).equal(2 * x)
    assert result.storage_offset() == 0 and result.untyped_storage().resizable()


def test_lists_numbers_and_empty_tensors():
    x = randn(6, 37)
    assert_close(loss(x, LABELS.tolist()), F.cross_entropy(x, LABELS))
    assert_close(tvmops.prelu(x, 0.25), F.leaky_relu(x, 0.25))
    value, (gradient,) = gradients(loss, x[:0], LABELS[:0])
    assert (value, gradient.shape) == (0, (0, 37))
    with pytest.raises(InvalidArgumentError, match="logits has 0 classes"):
        loss(x[:, :0], LABELS)


def test_value_and_grad_and_vjp_return_plain_tensors():
    x = randn(6, 37).requires_grad_()
    expected = torch.autograd.grad(F.cross_entropy(x, LABELS), x)[0]
    value, pullback = loss.vjp(x, LABELS)
    found = (*loss.value_and_grad(x, LABELS), value, pullback())
    assert_close(found, (F.cross_entropy(x, LABELS), expected) * 2)
    assert not any(tensor.requires_grad for tensor in found)


def test_errors_are_typed():
    x = randn(6, 37).requires_grad_()
    freed = randn(6, 37)
    freed.untyped_storage().resize_(0)
    for call, kind, text in [
        (lambda: loss(x, LABELS + 1), InvalidArgumentError, r"labels\[2\] is 37, but"),
        (lambda: loss(x.bfloat16(), LABELS + 1), InvalidArgumentError, r"labels\[2\] is 37, but"),
        (lambda: tvmops.cross_entropy_from_probs(x, LABELS), InvalidArgumentError, "probability"),
        (lambda: loss(x, LABELS[1:]), InvalidArgumentError, "needs shape"),
        (lambda: loss(x.to_sparse(), LABELS), InvalidArgumentError, "logits is a sparse"),
        (lambda: loss(x, LABELS.numpy()), InvalidArgumentError, "labels is in the host's memory"),
        (lambda: loss(np.ones((6, 37)), LABELS), InvalidArgumentError, "labels is a PyTorch"),
        (lambda: loss(x, LABELS.to("meta")), InvalidArgumentError, "labels is on meta"),
        (lambda: loss(x, LABELS, weight=x[0]), UnsupportedError, "weight has no gradient"),
        (lambda: loss(freed, LABELS), UnsupportedError, "no memory of its own"),
        (lambda: torch.vmap(loss.value_and_grad)(x, LABELS), UnsupportedError, "torch.func"),
        (lambda: tvmops.softmax(torch.zeros(1).expand(2**25, 2**25)), MemoryError, "not enough"),
        (lambda: loss.value_and_grad(x, LABELS, upstream=x), InvalidArgumentError, "upstream"),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_another_kind_of_device_is_refused():
    class Elsewhere(torch.Tensor):
        is_cpu, device = False, torch.device("mps")

    with pytest.raises(UnavailableError, match="x is a PyTorch tensor on mps"):
        tvmops.softmax(randn(3).as_subclass(Elsewhere))


def test_an_error_in_the_backward_pass_keeps_its_type():
    @tvmops.operator(x="n", at="int m")
    def pick(x, at):
        return te.compute(at.shape, lambda i: x[at[i]])

    x, at = randn(4).requires_grad_(), torch.tensor([1, 2])
    value = pick(x, at)
    at.data[0] = 9  # Autograd does not see this.
    with pytest.raises(InvalidArgumentError, match=r"^pick: at\[0\] is 9"):
        value.sum().backward()


def test_a_traced_jax_array_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(UnsupportedError, match=r"^prelu: alpha is a traced JAX array"):
        jax.make_jaxpr(lambda alpha: tvmops.prelu(np.ones(3), alpha))(np.ones(3))
