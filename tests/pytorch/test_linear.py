"""linear_cross_entropy, on NumPy arrays and on tensors."""

import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_cases import gradients, labels_for, randn

import tvmops
from tvmops import InvalidArgumentError, UnsupportedError
from tvmops import linear_cross_entropy as fused
from tvmops.integrations.torch.products import TorchProducts
from tvmops.runtime.linear.products import KernelProducts
from tvmops.torch import LinearCrossEntropyLoss

ALL = ("hidden", "matrix", "bias")


def layer(rows=(12,), classes=150, features=5, dtype=torch.float32):
    shapes = (*rows, features), (classes, features), (classes,)
    return [randn(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]


def exact(hidden, matrix, bias, labels, upstream=1.0, **options):
    """The plain loss of all the logits, and its gradients, by products in float64."""
    hidden, matrix = hidden.double(), matrix.double()
    logits = (hidden @ matrix.T + bias).float()
    value, d = tvmops.softmax_with_cross_entropy.value_and_grad(
        logits, labels, upstream=upstream, **options
    )
    flat, rows = d.double().reshape(-1, len(matrix)), hidden.reshape(-1, hidden.shape[-1])
    return value, tuple(g.float() for g in (d.double() @ matrix, flat.T @ rows, flat.sum(0)))


@pytest.fixture
def products(monkeypatch):
    """The multiplications in each matrix product, whether it is PyTorch's or ours."""
    counts = []
    for kind in TorchProducts, KernelProducts:

        def counting(self, out, a, b, add, multiply=kind.multiply):
            counts.append(out.numel() * a.shape[1])
            multiply(self, out, a, b, add)

        monkeypatch.setattr(kind, "multiply", counting)
    return counts


@pytest.mark.parametrize("is_slow", [False, True])
def test_our_products_stand_in_for_a_slow_library(monkeypatch, is_slow):
    monkeypatch.setattr("tvmops.integrations.torch.products.has_slow_blas", lambda: is_slow)
    monkeypatch.setattr(TorchProducts if is_slow else KernelProducts, "multiply", None)
    (hidden, matrix, _), labels = layer(), labels_for(12)
    assert_close(
        gradients(lambda h, m: fused(h, m, labels, chunk_bytes=3000), hidden, matrix),
        gradients(lambda h, m: F.cross_entropy(h @ m.T, labels), hidden, matrix),
    )


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_seeded_combinations_of_every_option(library, soft, reduction):
    for seed in range(12):
        pick = random.Random(f"{soft} {reduction} {seed}").choice
        rows = pick([(), (11,), (3, 6)])
        hidden, matrix, bias = layer(rows)
        labels = randn(*rows, 150, seed=seed).softmax(-1)
        if not soft:
            labels = labels.argmax(-1)
            labels.view(-1)[1::3] = 7
        if len(rows) == 2:  # A language model's shifted views.
            hidden, labels = hidden[:, :-1], labels[:, 1:]
        matrix = pick([matrix, matrix.T.contiguous().T, matrix.repeat_interleave(2, 1)[:, ::2]])
        tables = {"weight": randn(150, seed=4).exp(), "prior": randn(150, seed=5).softmax(0)}
        options = {"label_smoothing": pick([0, 0.1]), "z_loss": pick([0, 0.01]), "ignore_index": 7}
        options |= {"reduction": reduction, **pick([{}, tables, tables | {"softcap": 4.0}])}
        upstream = randn(*hidden.shape[:-1] if reduction == "none" else (), seed=6)
        expected = exact(hidden, matrix, bias, labels, upstream, **options)

        given = options | {"hidden": hidden, "matrix": matrix, "labels": labels, "bias": bias}
        given["upstream"], given["chunk_bytes"] = upstream, pick([None, 1, 7000])
        if library == "numpy":
            given = {k: v.numpy() if torch.is_tensor(v) else v for k, v in given.items()}
        upstream = given.pop("upstream")
        value, pullback = fused.vjp(**given, wrt=ALL)
        for found in [
            fused.value_and_grad(**given, wrt=ALL, upstream=upstream),
            (value, pullback(upstream)),
            (fused(**given), pullback(upstream)),
        ]:
            assert type(found[1][0]) is type(given["hidden"])
            tensors = torch.as_tensor(found[0]), tuple(map(torch.as_tensor, found[1]))
            assert_close(tensors, expected, rtol=2e-5, atol=2e-5)


def test_more_classes_than_one_strip():
    (hidden, matrix, bias), labels = (
        layer(classes=128 * torch.get_num_threads() + 150),
        labels_for(12),
    )
    for given in matrix, matrix.T.contiguous().T, matrix.double():
        value, found = fused.value_and_grad(
            hidden, given, labels, bias=bias, wrt=ALL, chunk_bytes=9000
        )
        assert_close(
            (value, found),
            exact(hidden, matrix, bias, labels),
            check_dtype=False,
            rtol=2e-5,
            atol=1e-6,
        )


def test_finite_differences():
    hidden, matrix, bias = (x.numpy() for x in layer((4,), 6, 3))
    report = tvmops.check_grad(fused, (hidden, matrix, np.array([1, -100, 5, 0])), {"bias": bias})
    assert report.checked == 12 + 18 + 6


@pytest.mark.parametrize(
    ("reduction", "frozen", "forward", "backward"),
    [("mean", False, 3, 0), ("sum", True, 2, 0), ("none", False, 1, 3)],
)
def test_the_products_that_are_made(products, reduction, frozen, forward, backward):
    (hidden, matrix, _), labels = layer(), labels_for(12)
    one = 9 * matrix.numel()  # Three of the rows are ignored.
    hidden.requires_grad_(), matrix.requires_grad_(not frozen)
    module = LinearCrossEntropyLoss(reduction=reduction, chunk_bytes=3000)
    value = module(hidden, matrix, labels)
    assert sum(products) == forward * one
    value.sum().backward()
    assert sum(products) == (forward + backward) * one
    assert (matrix.grad is None) == frozen
    products.clear()
    with torch.no_grad():
        module(hidden, matrix, labels)
    assert sum(products) == one


def test_the_rows_losses_can_be_masked_in_place():
    def masked(loss):
        return gradients(lambda h: loss(h).mul_(torch.arange(12) % 2), hidden)

    (hidden, matrix, _), labels = layer(), labels_for(12)
    assert_close(
        masked(lambda h: fused(h, matrix, labels, reduction="none")),
        masked(lambda h: F.cross_entropy(h @ matrix.T, labels, reduction="none")),
    )


def test_tied_weights():
    tokens = torch.arange(13) * 5 % 150

    def tied(loss):
        return gradients(lambda m: loss(m[tokens[:-1]].tanh(), m, tokens[1:]), layer()[1])

    assert_close(tied(fused), tied(lambda h, m, labels: F.cross_entropy(h @ m.T, labels)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_16_bit_gradients_are_summed_wide_scaled_and_rounded_once(dtype, reduction):
    (hidden, matrix, bias), labels = layer((400,), dtype=dtype), torch.arange(400) % 3
    bias[3:] -= 20  # Unscaled, most of the matrix's gradient would be 0 in float16.
    scale = 2.0**12 if reduction == "mean" else 2.0**4
    inputs = [x.requires_grad_() for x in (hidden, matrix, bias)]
    value = fused(hidden, matrix, labels, bias=bias, reduction=reduction, chunk_bytes=5000)
    found = torch.autograd.grad(value.sum() * scale, inputs)
    expected = exact(*(x.detach() for x in inputs), labels, scale, reduction=reduction)
    assert_close(value, expected[0])
    assert (expected[1][1].abs() / 2**12 < 2**-25).float().mean() > 0.5
    for ours, theirs in zip(found, expected[1], strict=True):
        assert ours.dtype == dtype
        assert_close(ours.float(), theirs, rtol=torch.finfo(dtype).eps, atol=2**-24)


def test_autocast_on_the_cpu_loses_nothing():
    (hidden, matrix, _), labels = layer(), labels_for(12)
    expected = gradients(fused, hidden.bfloat16(), matrix, labels)
    with torch.autocast("cpu"):
        assert_close(gradients(fused, hidden.bfloat16(), matrix, labels), expected, rtol=0, atol=0)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_chunk_bytes_bounds_the_working_memory(soft, dtype):
    hidden, matrix, _ = (x.numpy().astype(dtype) for x in layer((600,), 4000, 128))
    labels = np.full((600, 4000), 1 / 4000, np.float32) if soft else np.arange(600)
    limit = 1 << 20  # Half of the matrix, and a ninth of the logits.
    fused.vjp(hidden[:1], matrix, labels[:1])
    tracemalloc.start()
    fused.vjp(hidden, matrix, labels, wrt=(0, 1), chunk_bytes=limit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert limit / 2 < peak - 4 * (hidden.size + matrix.size) < limit + 64 * len(hidden)


@pytest.mark.parametrize("library", [torch.Tensor.numpy, torch.as_tensor])
def test_rows_that_do_not_count(library):
    (hidden, matrix, bias), labels = layer(), labels_for(12)
    expected = exact(hidden, matrix, bias, labels)
    hidden[labels < 0] = torch.nan

    def run(hidden, labels, **tables):
        tables = {name: library(table) for name, table in (tables | {"bias": bias}).items()}
        value, found = fused.value_and_grad(
            *map(library, (hidden, matrix, labels)), wrt=ALL, **tables
        )
        return torch.as_tensor(value), tuple(map(torch.as_tensor, found))

    assert_close(run(hidden, labels), expected)
    for value, found in [
        run(hidden, torch.full((12,), -100)),
        run(hidden[:0], labels[:0]),
        run(hidden * torch.nan, labels, weight=torch.zeros(150)),
    ]:
        assert value == 0
        assert not any(gradient.any() for gradient in found)


def test_no_features_and_no_classes():
    value = fused(np.zeros((2, 0), np.float32), np.zeros((4, 0), np.float32), [1, 2])
    assert value == pytest.approx(np.log(4))
    value, d = fused.value_and_grad(np.ones((1, 3), np.float32), np.zeros((0, 3)), [-100])
    assert (value, d.tolist()) == (0, [[0, 0, 0]])


def test_out_pickling_and_a_bundle(bundle_folder):
    (hidden, matrix, _), labels = layer(), labels_for(12)
    expected = fused.value_and_grad(hidden, matrix, labels)
    assert pickle.loads(pickle.dumps(fused)) is fused
    bundled = pickle.loads(pickle.dumps(tvmops.load(bundle_folder).linear_cross_entropy))
    assert_close(bundled.value_and_grad(hidden, matrix, labels, out=hidden), expected)
    assert_close(hidden, expected[1])
    with pytest.raises(tvmops.UnavailableError, match=r"logits are float64\..*To include it, run"):
        bundled(hidden.double(), matrix, labels)


def test_errors():
    hidden, matrix, bias = layer((2, 6))
    labels = labels_for(12).view(2, 6)
    bad = labels.clone()
    bad[1, 4] = 150
    for call, text in [
        (
            lambda: fused(hidden, matrix, bad, chunk_bytes=1),
            r"labels\[1, 4\] is 150, but matrix has",
        ),
        (lambda: fused(hidden, matrix.T, labels), "matrix has shape.*features = 150, but hidden"),
        (lambda: fused(hidden, matrix, labels.T), "labels holds integers"),
        (lambda: fused(hidden, matrix, labels, bias=bias[1:]), "bias has shape"),
        (lambda: fused(hidden, matrix.long(), labels), "matrix is int64"),
        (lambda: fused(hidden, matrix.numpy(), labels), "matrix is in the host's memory"),
        (lambda: fused(hidden, torch.nn.Linear(5, 150), labels), "matrix is of type Linear"),
        (lambda: fused(hidden, matrix.to_sparse(), labels), "matrix is a sparse"),
        (lambda: fused(hidden, matrix, labels, chunk_bytes=0), "chunk_bytes is 0"),
        (lambda: fused(hidden, matrix, labels, axis=1), "there is no argument named axis"),
        (lambda: fused.value_and_grad(hidden, matrix, labels, wrt="bias"), "wrt names bias"),
        (lambda: fused.value_and_grad(hidden, matrix, labels, upstream=bias), "upstream is"),
        (lambda: LinearCrossEntropyLoss(label_smoothing=2), "label_smoothing is 2"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^linear_cross_entropy: {text}"):
            call()
    with pytest.raises(UnsupportedError, match="labels has no gradient"):
        fused(hidden, matrix, randn(2, 6, 150).requires_grad_())
