"""Several results, `out=`, static options and strides on tensors, eagerly and in a graph."""

import pytest
import torch
from torch.testing import assert_close
from torch_cases import randn
from typed_operators import add_and_sum, in_torch, momentum, pooled, spelled, spelling

import tvmops
import tvmops.torch
from tvmops import InvalidArgumentError, te
from tvmops.integrations.torch.backends import Tensors

KEEP = torch.tensor([True, False, True])


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_autograd_through_some_results(run, used):
    def loss(op, x, skip):
        results = op(x, skip, KEEP)
        return sum(results[i].sin().sum() for i in used), results[2]

    leaves = [randn(3, 9, seed=seed).requires_grad_() for seed in range(2)]
    expected, codes = loss(lambda *given: in_torch(torch, *given), *leaves)
    wanted = torch.autograd.grad(expected, leaves)
    for _ in range(2):
        value, found = run(lambda *given: loss(add_and_sum, *given))(*leaves)
        assert_close((value, found), (expected, codes))
        assert_close(torch.autograd.grad(value, leaves), wanted)


def test_an_unused_result_has_no_upstream(run):
    x = torch.full((3, 9), torch.inf, requires_grad=True)
    run(lambda x: add_and_sum(x, x.detach(), KEEP)[0].sum())(x).backward()
    assert_close(x.grad, KEEP[:, None].expand(3, 9).float())


def test_value_and_grad(run):
    def both(x):
        chosen = add_and_sum.value_and_grad(x, x, KEEP, upstream=(x, None, None))
        return chosen[1], add_and_sum.value_and_grad(x, x, KEEP)[1]

    x = randn(3, 9)
    assert_close(run(both)(x), (x * KEEP[:, None], (1 + 4 * x) * KEEP[:, None]))


def test_transform_of_any_types_and_a_tuple_of_one(run):
    def scaled(keep, k, x):
        return (te.if_then_else(keep, k * x, 0.0),)

    x, counts = randn(3).double().requires_grad_(), torch.arange(3, dtype=torch.int8)
    (value,) = run(lambda x: tvmops.transform(scaled, KEEP, 0.1, x))(x)
    assert_close(torch.autograd.grad(value.sum(), x)[0], KEEP.double() * 0.1, rtol=0, atol=0)
    assert run(lambda n: tvmops.transform(lambda a, b: a * b, n, 3))(counts).dtype == torch.int64


def test_a_step_in_place(run):
    p, g, m = (randn(40, seed=seed) for seed in range(3))
    expected, version = momentum(p, g, m), p._version
    p.requires_grad_()
    with pytest.raises(InvalidArgumentError, match=r"momentum: out is given .* torch\.no_grad"):
        momentum(p, g, m, out=(p, m))
    with torch.no_grad():
        run(lambda p, g, m: momentum(p, g, m, out=(p, m)))(p, g, m)
    assert_close((p, m), expected)
    assert p._version > version and m._version
    expected = 2 * g
    run(lambda g: tvmops.transform(lambda a: 2 * a, g, out=g))(g)
    assert_close(g, expected)


def test_a_wrong_out_for_tensors_with_no_data():
    x = torch.empty(3, 4, device="meta")
    with pytest.raises(InvalidArgumentError, match="softmax: out must be a tensor"):
        tvmops.softmax(x, out=torch.empty(2, 3, 4, device="meta"))
    with pytest.raises(InvalidArgumentError, match="width must divide"):
        pooled(x)


def test_each_static_value_has_its_kernel(run):
    function = run(lambda x, k, value: spelled(x, k=k, any=value))
    for k, value in (1, (1,)), (2, (1,)), (3, (1.0,)), (3, (True,)), (3, (0.0,)), (3, (-0.0,)):
        for _ in range(2):
            assert function(torch.zeros(1), k, value) == spelling(k, value)


def test_a_requirement_of_changing_sizes(run):
    function = run(lambda x: pooled(x, taps=[1, 1]))
    for columns in 14, 21:
        assert_close(function(torch.ones(4, columns)), torch.full((4, columns // 7), 2.0))
    with pytest.raises(InvalidArgumentError, match="cols = 22"):
        function(torch.ones(4, 22))


def test_shifted_logits_are_not_copied(run, monkeypatch):
    def loss(function, logits):
        return function(logits[:, :-1].transpose(1, 2), labels)

    logits, labels = randn(3, 6, 40).requires_grad_(), torch.arange(15).reshape(3, 5)
    (expected,) = torch.autograd.grad(loss(torch.nn.functional.cross_entropy, logits), logits)
    monkeypatch.setattr(Tensors, "copy", lambda *_: pytest.fail("an input was copied"))
    run(lambda logits: loss(tvmops.torch.cross_entropy, logits))(logits).backward()
    assert_close(logits.grad, expected)


def test_a_backward_pass_notices_new_strides():
    x, labels = randn(3, 3, 5), torch.zeros(3, 3, dtype=torch.int64)
    loss = tvmops.softmax_with_cross_entropy
    _, pullback = loss.vjp(x.requires_grad_(), labels)
    _, value = loss(x, labels), loss(x, labels)
    x.data = x.data.transpose(0, 1)
    expected = loss.value_and_grad(x.contiguous(), labels)[1]
    assert_close((pullback(), *torch.autograd.grad(value, x)), (expected, expected))
