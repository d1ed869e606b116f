"""Random shapes, types, layouts and options, against the reference and against PyTorch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS
from losses import KINDS, ROUNDING, assert_accurate, assert_same_bits, assert_within
from torch.nn.functional import cross_entropy, one_hot

from tvmops import softmax_with_cross_entropy as loss
from tvmops.runtime.dtypes import FLOATS, numpy_type

SIZES = [1, 2, *(lanes + step for lanes in (4, 8, 16, 32, 48, 64) for step in (-1, 0, 1)), 0]
MOST_ELEMENTS = 20_000
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@st.composite
def calls(draw, kind, empty=True):
    """Draw the inputs, options and upstream of a call."""
    sizes = SIZES if empty else SIZES[:-1]
    classes = draw(st.sampled_from([*sizes, 127, 129, 257, 1000]))
    rows = []
    for _ in range(draw(st.sampled_from([1, 2, 1, 3, 0]))):
        room = MOST_ELEMENTS // max(classes * math.prod(rows), 1)
        rows.append(draw(st.sampled_from([size for size in sizes if size <= room])))
    axis = draw(st.integers(0, len(rows)))
    shape = (*rows[:axis], classes, *rows[axis:])
    seed = draw(st.integers(0, 2**32))
    inputs, rng = kind.inputs(shape, axis, seed), np.random.default_rng(seed + 1)
    options = {
        "axis": axis - len(shape) * draw(st.booleans()),
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 0.5, 1.0])),
        "z_loss": draw(st.sampled_from([0.0, 1e-4, 0.3])),
        "softcap": draw(st.sampled_from([2.0, 30.0, 1e4])) if kind.softcap else None,
    }
    labels = inputs["labels"]
    if kind.soft:
        factors = rng.choice(draw(st.sampled_from([[1], [0, 1, 3]])), shape)
        labels[...] = labels.astype(np.float64) * factors
    else:
        options["ignore_index"] = ignored = draw(st.sampled_from([-100, -1, 0, 255]))
        share = draw(st.sampled_from([0.0, 0.3, 0.3, 1.0])) if classes else 1.0
        labels[rng.random(labels.shape) < share] = ignored
        if draw(st.booleans()):
            inputs["labels"] = np.expand_dims(labels, axis)
    for name in kind.tables:
        table = inputs[name].astype(np.float32)
        inputs[name] = table.astype(numpy_type(draw(st.sampled_from(FLOATS))))
    upstream = rng.standard_normal(rows if options["reduction"] == "none" else (), np.float32)
    return inputs, options, upstream.astype(np.float64)


def differentiable(kind):
    return ("logits", "labels") if kind.soft else ("logits",)


@each_kind
@settings(max_examples=35)
@given(data=st.data())
def test_agrees_with_the_reference(kind, data):
    assert_accurate(*data.draw(calls(kind)))


def pytorch(inputs, options, upstream):
    """Return PyTorch's float64 loss, and each gradient with the summed magnitudes of its terms."""
    axis, smoothing, cap = options["axis"], options["label_smoothing"], options["softcap"]
    tensors = {name: torch.tensor(array.astype(np.float64)) for name, array in inputs.items()}
    moved = tensors["logits"].requires_grad_().movedim(axis, -1)
    x = moved.reshape(-1, moved.shape[-1])
    z = x if cap is None else cap * torch.tanh(x / cap)
    weight, prior = tensors.get("weight"), tensors.get("prior")
    weights = torch.ones_like(x[0]) if weight is None else weight
    hard = inputs["labels"].dtype.kind == "i"
    if hard:
        target = tensors["labels"].reshape(-1).long()
        kept = target != options["ignore_index"]
        q = one_hot(target * kept, x.shape[1]).double()
        count, divisor = kept.sum().item(), weights[target[kept]].sum().item()
    else:
        q = target = tensors["labels"].requires_grad_().movedim(axis, -1).reshape(x.shape)
        kept = torch.ones(len(x), dtype=torch.bool)
        count = divisor = len(x)
    t = (1 - smoothing) * q + smoothing * (1 / x.shape[1] if prior is None else prior)
    if prior is None:
        ignored = {"ignore_index": options["ignore_index"]} if hard else {}
        rows = cross_entropy(
            z, target, weight, reduction="none", label_smoothing=smoothing, **ignored
        )
    else:
        rows = cross_entropy(z, t, weight, reduction="none") * kept
    if options["reduction"] != "mean" or not count:
        count = divisor = 1
    lse = z.logsumexp(1)
    rows = rows / divisor + options["z_loss"] * lse**2 * kept / count
    value = rows.reshape(moved.shape[:-1]) if options["reduction"] == "none" else rows.sum()
    g = torch.tensor(upstream)
    value.backward(g)

    mass = weights * t / divisor
    of_softmax = mass.sum(1) + 2 * options["z_loss"] * lse.abs() / count
    terms = (of_softmax[:, None] * z.softmax(1) + mass) * g.abs().reshape(-1, 1) * kept[:, None]
    terms = terms if cap is None else terms / torch.cosh(x / cap) ** 2
    terms = terms.detach().reshape(moved.shape).movedim(-1, axis)
    gradients = [(tensors["logits"].grad.numpy(), terms.numpy())]
    if not hard:
        gradients.append((tensors["labels"].grad.numpy(), tensors["labels"].grad.abs().numpy()))
    return value.detach().numpy(), gradients


@each_kind
@settings(max_examples=25)
@given(data=st.data())
def test_agrees_with_pytorch(kind, data):
    inputs, options, upstream = data.draw(calls(kind, empty=False))
    inputs["logits"] /= 4  # On sharper rows PyTorch's own float64 error passes the limit.
    exact, exact_gradients = pytorch(inputs, options, upstream)
    wrt = differentiable(kind)
    value, gradients = loss.value_and_grad(**inputs, **options, wrt=wrt, upstream=upstream)

    double = kind.dtype == "float64"
    for found in (value, loss(**inputs, **options)):
        assert found.dtype == ("float64" if double else "float32")
        assert_within(found, exact, (1e-12 if double else 1e-5) * np.maximum(1, np.abs(exact)))
    for name, found, (exact, terms) in zip(wrt, gradients, exact_gradients, strict=True):
        assert found.dtype == inputs[name].dtype
        relative, absolute = ROUNDING.get(found.dtype.name, (0, 0))
        limit = (1e-12 if double else 2e-5) * terms + relative * np.abs(exact) + absolute
        assert_within(found, exact, limit)


@each_kind
@settings(max_examples=20)
@given(data=st.data())
def test_layouts_give_the_clean_result_and_stay_unchanged(kind, data):
    inputs, options, upstream = data.draw(calls(kind))
    clean = inputs | {"upstream": upstream}
    odd = {name: data.draw(st.sampled_from(LAYOUTS))(np.array(a)) for name, a in clean.items()}
    before = {name: array.tobytes() for name, array in odd.items()}
    wrt = differentiable(kind)
    assert_same_bits(
        loss.value_and_grad(**odd, **options, wrt=wrt),
        loss.value_and_grad(**clean, **options, wrt=wrt),
    )
    assert_same_bits(loss(**{n: odd[n] for n in inputs}, **options), loss(**inputs, **options))
    assert {name: array.tobytes() for name, array in odd.items()} == before
