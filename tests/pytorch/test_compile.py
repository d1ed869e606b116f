"""The operators inside torch.compile and PyTorch's other tracers."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch_cases import CALLS, gradients, labels_for, randn, te

import tvmops
import tvmops.torch
from tvmops import softmax_with_cross_entropy as loss
from tvmops.integrations.torch.custom_ops import custom_ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_row_count_and_its_ops_pass_opcheck(name):
    ours, theirs, inputs = CALLS[name]
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(lambda *given: ours(*given), backend=counter, dynamic=True)
    counts = set()
    for rows in 6, 9, 50:
        assert_close(gradients(function, *inputs(rows)), gradients(theirs, *inputs(rows)))
        counts.add(counter.frame_count)
    assert len(counts) == 1

    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tvmops":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Recorder():
        gradients(ours, *inputs(6))
    assert len(calls) == (1 if name == "linear_cross_entropy" else 2)
    for op, args in calls:
        forward = not op.__name__.endswith("_gradients.default")
        args = [
            a.detach().requires_grad_(forward and a.is_floating_point())
            if isinstance(a, torch.Tensor)
            else a
            for a in args
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_default_backend_with_the_modules():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.plain = tvmops.torch.CrossEntropyLoss(randn(37).exp(), label_smoothing=0.1)
            self.fused = tvmops.torch.LinearCrossEntropyLoss(z_loss=0.01, chunk_bytes=2000)
            self.each = tvmops.torch.LinearCrossEntropyLoss(reduction="none")

        def forward(self, hidden, matrix, labels):
            plain = self.plain((hidden @ matrix.T).transpose(1, 2), labels)
            return plain, self.fused(hidden, matrix, labels), self.each(hidden, matrix, labels)

    model = Model()
    fast = compiled(model, backend="inductor")
    for rows in 4, 6:
        inputs = randn(2, rows, 5), randn(37, 5, seed=1), labels_for(2 * rows).view(2, rows)
        found, expected = (gradients(lambda *x, m=m: sum(m(*x)), *inputs) for m in (fast, model))
        assert_close(found, expected)


def test_a_bundles_operator_and_a_result_whose_size_is_a_formula(library_folder):
    @tvmops.operator(x="*rows cols")
    def steps(x):
        return te.compute((x.shape[0], x.shape[1] - 1), lambda r, c: x[r, c + 1] - x[r, c])

    kernels = tvmops.load(library_folder)
    function = compiled(lambda x: steps(kernels.softmax(x)), dynamic=True)
    for shape in (4, 9), (7, 5):
        x = randn(*shape)
        assert_close(gradients(function, x), gradients(lambda x: x.softmax(-1).diff(), x))


def test_value_and_grad_vjp_and_plain_numbers():
    def function(x, labels, slope):
        value, pullback = tvmops.prelu.vjp(x, slope)
        return loss.value_and_grad(x, labels=labels, upstream=2.0), value, pullback(x)

    fast = compiled(function)
    for slope in 0.25, 0.5, 0.75:
        inputs = randn(6, 37), labels_for(6), slope
        assert_close(fast(*inputs), function(*inputs))


def test_closures_of_one_code_are_told_apart():
    def times(k):
        return lambda a: a * k

    x, function = randn(5), compiled(lambda fn, x: tvmops.transform(fn, x))
    for k in 2.0, 3.0:
        assert_close(function(times(k), x), x * k)
    inside = torch.compile(lambda fn, x: tvmops.transform(lambda a: fn(a), x), backend="eager")
    for k in 2.0, 3.0:
        assert_close(inside(times(k), x), x * k)


@pytest.mark.parametrize("kind", ["closure", "method"])
def test_a_function_that_no_graph_can_hold_breaks_it(kind):
    class Times(torch.nn.Module):
        k = 2.0

        def times(self, a):
            return a * self.k

        def forward(self, x):
            return tvmops.transform(self.times if kind == "method" else lambda a: a * self.k, x)

    x, module = randn(5), Times()
    with pytest.raises(Exception, match="a graph cannot hold this function"):
        compiled(module)(x)
    broken = torch.compile(module, backend="eager")
    for module.k in 2.0, 3.0:
        assert_close(gradients(broken, x), gradients(lambda x: x * module.k, x))


def test_options_that_are_not_plain_numbers():
    options = {"ignore_index": np.int64(-100), "label_smoothing": torch.tensor(0.25)}
    function = torch.compile(tvmops.torch.CrossEntropyLoss(**options), backend="eager")
    inputs = randn(6, 37), labels_for(6)
    assert_close(function(*inputs), F.cross_entropy(*inputs, **options))


def test_an_ops_name_follows_what_it_computes():
    def name(fn):
        return custom_ops(tvmops.transform._operator(fn, 1)).name

    names = [name(lambda a: a * 5), name(lambda a: a * 6), name(lambda a: 1 * a * 5)]
    stems = [re.match("transform_[0-9a-f]{10}", found)[0] for found in names]
    assert stems[0] == stems[2] != stems[1]
    assert custom_ops(loss).name == "softmax_with_cross_entropy"


def test_a_constant_that_changes_after_tracing_raises():
    k, x = [2.0], randn(5)

    def fn(a):
        return a * k[0]

    function = compiled(lambda x: tvmops.transform(fn, x))
    assert_close(function(x), 2 * x)
    k[0] = 3.0
    with pytest.raises(tvmops.UnsupportedError, match="has changed since PyTorch traced"):
        function(x)
    torch.compiler.reset()
    assert_close(function(x), 3 * x)


def test_errors():
    x, function = randn(6, 37), compiled(lambda x, labels: loss(x, labels))
    with pytest.raises(tvmops.InvalidArgumentError, match=r"labels\[0\] is 37"):
        function(x, torch.full((6,), 37))
    with pytest.raises(Exception, match=r"labels holds integers.*needs shape"):
        function(x, labels_for(5))


@pytest.mark.parametrize("name", ["softmax_with_cross_entropy", "linear_cross_entropy"])
def test_a_second_derivative_through_a_graph_raises(name):
    ours, _, inputs = CALLS[name]
    x, *rest = inputs(6)
    value = compiled(ours, backend="eager")(x.requires_grad_(), *rest)
    (first,) = torch.autograd.grad(value, x, create_graph=True)
    with pytest.raises(tvmops.UnsupportedError, match="a second derivative"):
        torch.autograd.grad((first + x * x).sum(), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_other_tracers_record_the_call():
    module, labels = tvmops.torch.CrossEntropyLoss(), labels_for(6)
    example, x = (randn(6, 37), labels), randn(6, 37, seed=1)
    for traced in torch.export.export(module, example).module(), torch.jit.trace(module, example):
        assert_close(traced(x, labels), F.cross_entropy(x, labels))
    assert module(x.to("meta"), labels.to("meta")).shape == ()
