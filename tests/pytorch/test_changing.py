"""Under torch.compile: options that change each step, and sizes that depend on the data."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch_cases import CALLS, gradients, labels_for, randn, te

import tvmops
import tvmops.torch
from tvmops import InvalidArgumentError

X, LABELS, MATRIX = randn(6, 37), labels_for(6), randn(37, 37, seed=1)
STEPS = range(12)  # Dynamo compiles a function at most 8 times.


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@tvmops.operator(x="rows cols")
def later_rows(x, *, skip=1):
    return te.compute(((x.shape[0] - skip) // 2, x.shape[1]), lambda r, c: x[r + skip, c])


CHANGING = {
    "drop-in": (
        lambda x, k: tvmops.torch.cross_entropy(x, LABELS, label_smoothing=k, softcap=1 + k),
        [step / 13 for step in STEPS],
    ),
    "linear": (
        lambda x, k: tvmops.linear_cross_entropy(x, MATRIX, LABELS, z_loss=k),
        [step / 13 for step in STEPS],
    ),
    "bounds": (lambda x, k: tvmops.clip(x, low=k, high=k + 1), [0.1 + step / 13 for step in STEPS]),
    "pullback": (
        lambda x, k: x * tvmops.scale.value_and_grad(x, factor=k)[1],
        [step / 13 for step in STEPS],
    ),
    "int": (lambda x, k: tvmops.torch.cross_entropy(x, LABELS.abs() % 37, ignore_index=k), STEPS),
    "int for a float": (lambda x, k: tvmops.scale(x, factor=k), STEPS),
    "chunks": (
        lambda x, k: tvmops.linear_cross_entropy(x, MATRIX, LABELS, chunk_bytes=k),
        range(1000, 1012),
    ),
    "result's size": (lambda x, k: later_rows(x.repeat(5, 1), skip=k), range(2, 14)),
    "tensor": (lambda x, k: tvmops.scale(x, factor=k), torch.arange(12.0).unbind()),
    "NumPy": (lambda x, k: tvmops.scale(x, factor=k), np.arange(12, dtype=np.float32)),
    "NumPy for an array": (lambda x, k: tvmops.prelu(x, k), np.linspace(0, 1, 12)),
    "NumPy upstream": (
        lambda x, k: x * tvmops.scale.vjp(x, factor=2.0)[1](k),
        np.linspace(0, 1, 12),
    ),
}


@pytest.mark.parametrize("name", CHANGING)
def test_an_option_that_changes_compiles_no_more(name):
    function, values = CHANGING[name]
    fast = compiled(function, counter := CompileCounterWithBackend("aot_eager"))
    counts = []
    for k in values:
        assert_close(*(gradients(functools.partial(f, k=k), X) for f in (fast, function)))
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]


@pytest.mark.thorough
def test_the_default_backend_keeps_every_digit_of_an_option_on_picked_rows():
    x = X.double()
    fast = compiled(lambda x, k, n: tvmops.scale(x[LABELS >= 0], factor=k, bias=n), "inductor")
    for step in STEPS:
        k, n = 0.1 + step, 2**24 + step
        assert torch.equal(fast(x, k, n), tvmops.scale(x[LABELS >= 0], factor=k, bias=n))


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda k: tvmops.torch.cross_entropy(X, LABELS, label_smoothing=k), (0.1, 0.2), 1.5),
        (lambda k: tvmops.clip(X, low=k, high=1.0), (0.1, 0.2), 2.0),
        (lambda k: tvmops.scale(X, factor=k), torch.tensor([1.0, 2.0]), torch.tensor(torch.nan)),
    ],
)
def test_a_changing_option_is_checked_as_in_eager_mode(function, good, bad):
    fast = compiled(function)
    for k in good:
        fast(k)
    with pytest.raises(InvalidArgumentError) as expected:
        function(bad)
    with pytest.raises(InvalidArgumentError) as found:
        fast(bad)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_loss": True}, "z_loss is True"),
        ({"ignore_index": 1.5}, "ignore_index is 1.5"),
        ({"z_loss": torch.ones((), requires_grad=True)}, "requires a gradient"),
    ],
)
def test_an_option_of_the_wrong_type_is_refused_while_tracing(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        tvmops.torch.cross_entropy(X.to("meta"), LABELS.to("meta"), **options)


ZEROS = {
    "option": lambda x, k: tvmops.scale(x, factor=k, bias=k),
    "array": lambda x, k: tvmops.prelu(-x, k),
    "list": lambda x, k: tvmops.prelu(-x, [k]),
    "upstream": lambda x, k: tvmops.scale.vjp(x, factor=2.0)[1](k),
}


@pytest.mark.parametrize("name", ZEROS)
def test_a_graph_for_one_zero_does_not_serve_the_other(name):
    x, function = torch.ones(3), ZEROS[name]
    fast = compiled(function)
    assert function(x, 0.0).signbit().ne(function(x, -0.0).signbit()).all()
    for k in 0.0, -0.0, 0.0, 1.0, 2.0, -0.0, 0.0:
        assert torch.equal(fast(x, k).signbit(), function(x, k).signbit())


def test_nor_does_a_graph_for_a_zero_in_a_closure():
    def function(x, k):
        return tvmops.transform(lambda a: te.if_then_else(a > 0, k, a), x)

    fast = compiled(function, counter := CompileCounterWithBackend("eager"))
    for k in 0.0, -0.0:
        fast(X, k)
    assert counter.frame_count == 2


def test_an_op_takes_the_arguments_that_saved_programs_hold():
    x = X.clone().requires_grad_()
    torch.ops.tvmops.scale(x, 2.0, 1.0).sum().backward()
    assert_close(x.grad, torch.full_like(x, 2.0))


PICKED = CALLS | {
    "drop-in": (tvmops.torch.cross_entropy, F.cross_entropy, lambda rows: (X, LABELS)),
    "soft labels": (tvmops.torch.cross_entropy, F.cross_entropy, lambda rows: (X, X.softmax(1))),
    "classes last": (
        lambda x, y: tvmops.torch.cross_entropy(x.transpose(1, 2), y),
        lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
        lambda rows: (randn(rows, 2, 37), labels_for(2 * rows).view(rows, 2)),
    ),
    "two picks that broadcast": (*CALLS["transform"][:2], lambda rows: (X, X + 1)),
    "result's size": (later_rows, lambda x: x[1 : 1 + (len(x) - 1) // 2], lambda rows: (X,)),
}


@pytest.mark.parametrize("name", PICKED)
def test_rows_picked_by_a_mask(name):
    ours, theirs, inputs = PICKED[name]

    def picked(function, keep, *given):
        # Each mask is a tensor of its own, so PyTorch cannot tell that the counts are equal.
        return function(*[x[keep > 0] if len(x) == len(keep) else x for x in given])

    fast = compiled(lambda keep, *given: picked(ours, keep, *given))
    for keep in torch.tensor([[1, 1, 0, 1, 1, 1], [0, 1, 0, 0, 0, 0]]):
        expected = gradients(functools.partial(picked, theirs, keep), *inputs(6))
        assert_close(gradients(functools.partial(fast, keep), *inputs(6)), expected)


def test_picks_of_different_counts_are_refused_when_the_graph_runs():
    fast = compiled(lambda x, y: tvmops.torch.cross_entropy(x[y >= 0], y[y > 0]))
    with pytest.raises(InvalidArgumentError, match=r"needs shape \(5,\)"):
        fast(X, LABELS)
