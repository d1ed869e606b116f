"""tvmops.torch.cross_entropy beside PyTorch's own."""

import copy
import inspect
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from processes import run_python
from torch.testing import assert_close
from torch_cases import gradients, labels_for, randn

import tvmops
from tvmops.torch import CrossEntropyLoss, cross_entropy


def logits_in(layout, classes, seed):
    """Return a leaf, and the view of it that the loss gets."""
    shape, view = {
        "one row": ((classes,), lambda x: x),
        "rows": ((9, classes), lambda x: x),
        "columns": ((classes, 9), lambda x: x.T),
        "sequences": ((3, classes, 5), lambda x: x),
        "images": ((2, classes, 3, 4), lambda x: x),
        "channels last": ((2, 3, 4, classes), lambda x: x.permute(0, 3, 1, 2)),
        "shifted": ((3, 6, classes), lambda x: x[:, :-1].transpose(1, 2)),
        "shifted and flattened": ((3, 6, classes), lambda x: x[:, :-1].flatten(0, 1)),
        "broadcast": ((1, classes), lambda x: x.expand(4, -1)),
    }[layout]
    return 3 * randn(*shape, seed=seed), view


LAYOUTS = [
    *("one row", "rows", "columns", "sequences", "images", "channels last"),
    *("shifted", "shifted and flattened", "broadcast"),
]


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("soft", [False, True])
def test_seeded_combinations_of_every_argument(layout, soft):
    for seed in range(24):
        pick = random.Random(f"{layout} {soft} {seed}").choice
        classes = pick([1, 3, 37, 300])
        leaf, view = logits_in(layout, classes, seed)
        axis = min(view(leaf).ndim - 1, 1)
        options = {
            "weight": pick([None, randn(classes, seed=seed).exp()]),
            "reduction": pick(["none", "sum", "mean"]),
            "label_smoothing": pick([0.0, 0.1, 1.0]),
            "ignore_index": -100 if soft else pick([-100, -1, classes + 2, max(classes - 1, 1)]),
            **pick(
                [{}, {}, {"size_average": pick([True, False])}, {"reduce": pick([True, False])}]
            ),
        }
        target = randn(*view(leaf).shape, seed=seed + 1).softmax(axis)
        if not soft:
            target = target.argmax(axis)
            target.view(-1)[1::3] = options["ignore_index"]
            target.view(-1)[0] = 0  # Some row counts.
        found, expected = (
            gradients(lambda x, t, f=f, v=view, o=options: f(v(x), t, **o), leaf, target)
            for f in (cross_entropy, F.cross_entropy)
        )
        assert_close(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("dtype", "target_type"),
    [
        (torch.bfloat16, torch.int64),
        (torch.float16, torch.uint8),
        (torch.float64, torch.int64),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
    ],
)
def test_result_types(dtype, target_type, autocast):
    x, target = randn(6, 37).to(dtype), randn(6, 37, seed=1).softmax(1)
    target = (target if target_type.is_floating_point else target.argmax(1)).to(target_type)
    with torch.autocast("cpu", enabled=autocast):
        found, expected = cross_entropy(x, target), F.cross_entropy(x, target)
    assert found.dtype == expected.dtype
    assert_close(found.double(), expected.double(), rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


def test_training_under_autocast():
    x, matrix, labels = randn(6, 5), randn(37, 5, seed=1), labels_for(6)
    with torch.autocast("cpu"):
        found, expected = (
            gradients(lambda x, m, f=f: f(x @ m.T, labels), x, matrix)
            for f in (cross_entropy, F.cross_entropy)
        )
    assert_close(found, expected, rtol=2**-7, atol=1e-3)


def test_a_channels_last_gradient_stays_channels_last():
    x = randn(2, 7, 3, 4).to(memory_format=torch.channels_last)
    _, (gradient,) = gradients(cross_entropy, x, torch.zeros(2, 3, 4, dtype=torch.int64))
    assert gradient.stride() == x.stride()


def test_the_further_options():
    x, labels, prior = randn(6, 37), labels_for(6), randn(37, seed=1).softmax(0)

    def expected(x):
        z = (5 * torch.tanh(x / 5))[labels >= 0]
        target = 0.8 * F.one_hot(labels[labels >= 0], 37) + 0.2 * prior
        return F.cross_entropy(z, target) + 0.1 * z.logsumexp(1).square().mean()

    module = CrossEntropyLoss(label_smoothing=0.2, prior=prior, z_loss=0.1, softcap=5.0)
    assert_close(gradients(module, x, labels), gradients(expected, x))


def test_an_option_in_a_tensor_is_read_at_each_call():
    x, labels, smoothing = randn(6, 37), labels_for(6), torch.tensor(0.0)
    for _ in range(3):
        options = {"label_smoothing": smoothing.add_(0.25)}
        assert_close(cross_entropy(x, labels, **options), F.cross_entropy(x, labels, **options))


def test_the_deliberate_differences():
    x, ignored = randn(2, 3), torch.full((2,), -100)
    assert F.cross_entropy(x, ignored).isnan()
    assert_close(gradients(cross_entropy, x, ignored), (torch.zeros(()), (torch.zeros(2, 3),)))
    masked, target = torch.tensor([[0.0, -torch.inf]]), torch.tensor([[1.0, 0.0]])
    assert F.cross_entropy(masked, target).isnan()
    assert cross_entropy(masked, target) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(cross_entropy, F.cross_entropy), (CrossEntropyLoss, torch.nn.CrossEntropyLoss)],
)
def test_the_parameters_are_pytorchs_and_three_more(ours, theirs):
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    )
    assert found == [*expected, ("prior", None), ("z_loss", 0.0), ("softcap", None)]


def test_the_module_shares_pytorchs_state():
    theirs = torch.nn.CrossEntropyLoss(randn(37).exp(), ignore_index=7, reduction="sum")
    ours = CrossEntropyLoss(torch.ones(37), ignore_index=7, reduction="sum", prior=torch.ones(37))
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())
    x, labels = randn(6, 37), labels_for(6).abs() % 37
    for module in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_close(module(x, labels), theirs(x, labels))
    assert ours.double().prior.dtype == torch.float64


def test_errors():
    x, labels = randn(6, 37), labels_for(6)
    for call, text in [
        (lambda: cross_entropy(x.numpy(), labels), "of types ndarray and Tensor"),
        (lambda: cross_entropy(x, labels, reduction="avg"), "reduction is 'avg'"),
        (lambda: cross_entropy(x.to_sparse(), labels), "sparse"),
        (lambda: cross_entropy(x[0, 0], labels[0]), "needs an axis of classes"),
        (lambda: CrossEntropyLoss([1.0, 2.0]), "weight is of type list"),
    ]:
        with pytest.raises(tvmops.InvalidArgumentError, match=text):
            call()


def test_without_pytorch():
    code = """
        import sys, tvmops
        sys.modules["torch"] = None
        assert not hasattr(tvmops, "torch")
        try:
            import tvmops.torch
        except ImportError as error:
            print(isinstance(error, tvmops.UnavailableError), error)
    """
    assert run_python(code).startswith("True tvmops.torch: it needs PyTorch")
