"""An input whose last axis is dense is read where it lies."""

import numpy as np
import pytest
from declaring import assert_close, normal, over
from hypothesis import given
from hypothesis import strategies as st

import tvmops
from tvmops import softmax_with_cross_entropy as loss
from tvmops import te
from tvmops.runtime.arrays import HOST, NumpyBackend
from tvmops.runtime.cuda.backends import PlainBackend
from tvmops.runtime.shapes import Sizes
from tvmops.runtime.signature import Input
from tvmops.runtime.strides import Strides

VIEWS = {
    "shifted": lambda x: x[:, :, :-1],
    "columns cut": lambda x: x[..., 1:],
    "heads": lambda x: x.transpose(0, 2, 1, 3),
    "reversed": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


@pytest.fixture
def copies(monkeypatch):
    """The shapes of the arrays that calls copy."""
    made = []
    for backend, real in (NumpyBackend, HOST.copy), (PlainBackend, None):

        def copy(self, array, dtype, real=real, method=backend.copy):
            made.append(array.shape)
            return real(array, dtype) if real else method(self, array, dtype)

        monkeypatch.setattr(backend, "copy", copy)
    return made


@tvmops.operator(x="batch *middle cols", counts="int batch cols", keep="bool *middle cols")
def weighted(x, counts, keep):
    def term(b, m, k):
        return te.if_then_else(keep[m, k], x[b, m, k] * x[b, m, k] * counts[b, k], 0.0)

    return te.compute(x.shape[:2], lambda b, m: over(te.sum, x.shape[2], lambda k: term(b, m, k)))


@pytest.mark.parametrize("classes", [5, 132])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_what_its_copy_does(on_target, copies, view, classes):
    x = view(normal(2, 3, 7, classes))
    labels = np.arange(x[..., 0].size).reshape(x.shape[:-1]) % 4
    counts = np.arange(2 * classes + 6, dtype=np.int16).reshape(2, -1)[:, : x.shape[-1]]
    for op, others in (loss, [labels]), (weighted, [counts, view(normal(2, 3, 7, classes) > 0)[0]]):
        expected = on_target(op).value_and_grad(x.copy(), *(other.copy() for other in others))
        value, pullback = on_target(op).vjp(x, *others)
        for found in on_target(op).value_and_grad(x, *others), (value, pullback()):
            assert_close(found[0], expected[0])
            assert_close(found[1], expected[1])
            assert found[1].flags.c_contiguous
    assert not copies


@pytest.mark.parametrize("inner", [3, 35])
def test_a_class_axis_that_is_not_last(on_target, copies, inner):
    x, op = normal(4, 3, 6, inner)[::-1, 1:, :5], on_target(tvmops.softmax)
    assert_close(op(x, axis=2), op(x.copy(), axis=2))
    assert not copies
    assert_close(op(x, axis=1), op(x.copy(), axis=1))
    assert copies == [x.shape]


def test_other_views_are_copied_once(copies):
    views = normal(4, 10)[:, ::2], normal(3, 3, 3, 3, 5)[1:, 1:, 1:, 1:], normal(4, 5).T
    for x in views:
        assert_close(tvmops.softmax(x), tvmops.softmax(x.copy()))
    assert copies == [x.shape for x in views]


def test_strides_select_no_plan_and_a_fault_names_its_element():
    probs = np.full((3, 4, 5), 0.2)[:, :-1]
    tvmops.cross_entropy_from_probs._plans.clear()
    for array in probs, probs.copy():
        tvmops.cross_entropy_from_probs(array, np.ones((3, 3), int))
    assert len(tvmops.cross_entropy_from_probs._plans) == 1
    probs[2, 1, 1] = 7
    with pytest.raises(tvmops.InvalidArgumentError, match=r"probs\[2, 1, 1\] is 7"):
        tvmops.cross_entropy_from_probs(probs, np.ones((3, 3), int))


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(-9, 9)), max_size=4))
def test_the_parameters_find_every_row(axes):
    shape, steps = tuple(n for n, _ in axes), [step for _, step in axes]
    x = np.lib.stride_tricks.as_strided(np.zeros(1, "B"), (*shape, 2), (*steps, 1))
    sizes = Sizes({"*rows": shape, "cols": (2,)})
    strides = Strides.of(Input("x", ("*rows", "cols")), sizes, "uint8", None)
    if (values := strides.describe(HOST.geometry(x), x.dtype)) is None:
        assert len(shape) == 4
        return
    stride, run, jump, outer_run, outer_jump = values.values()
    for i, at in enumerate(np.ndindex(shape)):
        assert i * stride + i // run * jump + i // outer_run * outer_jump == np.dot(at, steps)


def test_a_column_of_hard_labels_with_gaps():
    logits, labels = normal(6, 5), np.arange(18).reshape(6, 3) % 5
    loss = tvmops.softmax_with_cross_entropy
    assert loss(logits, labels[:, 1:2]) == loss(logits, labels[:, 1].copy())
