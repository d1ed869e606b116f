"""The call, `value_and_grad` and `vjp`, and the operator as a Python object."""

import inspect
import pickle
import pydoc

import numpy as np
import pytest
from layouts import WRITEABLE, read_only
from losses import FULL_HARD, HARD, SOFT, STRUCTURES, Kind, assert_same_bits

import tvmops
from tvmops import softmax_with_cross_entropy as loss

each_structure = pytest.mark.parametrize(("shape", "axis"), STRUCTURES.values(), ids=STRUCTURES)


def test_wrt_takes_names_and_positions_and_a_tuple_gives_a_tuple():
    inputs = SOFT.inputs((5, 7))
    _, (d_logits, d_labels) = loss.value_and_grad(**inputs, wrt=("logits", "labels"))
    assert_same_bits(loss.value_and_grad(**inputs)[1], d_logits)
    for wrt, expected in [
        ("logits", d_logits),
        (0, d_logits),
        ("labels", d_labels),
        (1, d_labels),
        ((0,), (d_logits,)),
        ((1, "logits"), (d_labels, d_logits)),
    ]:
        assert_same_bits(loss.value_and_grad(**inputs, wrt=wrt)[1], expected)
        assert_same_bits(loss.vjp(**inputs, wrt=wrt)[1](1.0), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_upstream_defaults_to_ones_and_scales_only_the_gradient(reduction):
    inputs = HARD.inputs((5, 7)) | {"reduction": reduction}
    value, gradient = loss.value_and_grad(**inputs)
    for upstream in -2, -2.0, np.float16(-2), np.full(value.shape, -2.0):
        assert_same_bits(loss.value_and_grad(**inputs, upstream=upstream), (value, -2 * gradient))


@each_structure
def test_a_pullback_can_be_called_many_times(shape, axis):
    inputs = HARD.inputs(shape, axis) | {"axis": axis, "reduction": "none"}
    value, pullback = loss.vjp(**inputs)
    assert_same_bits(value, loss(**inputs))
    upstreams = np.random.default_rng(0).standard_normal((3, *value.shape))
    for found, upstream in zip(list(map(pullback, upstreams)), upstreams, strict=True):
        assert_same_bits(found, loss.value_and_grad(**inputs, upstream=upstream)[1])


def test_options_may_be_numpy_scalars_and_integers():
    inputs = HARD.inputs((5, 7))
    assert_same_bits(
        loss(**inputs, label_smoothing=np.float32(0.25), z_loss=1, axis=np.array(1)),
        loss(**inputs, label_smoothing=0.25, z_loss=1.0),
    )


@each_structure
@pytest.mark.parametrize("kind", [HARD, SOFT, FULL_HARD, Kind("float16"), Kind("float64")], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_out_receives_the_gradient(kind, shape, axis, in_place):
    inputs = kind.inputs(shape, axis)
    options = kind.options | {"axis": axis, "label_smoothing": 0.1, "z_loss": 0.01}
    if not kind.soft:
        inputs["labels"].flat[1] = -100
    expected = loss.value_and_grad(**inputs, **options)
    out = inputs["logits"] if in_place else np.full_like(inputs["logits"], np.nan)
    found = loss.value_and_grad(**inputs, **options, out=out)
    assert found[1] is out
    assert_same_bits(found, expected)


@each_structure
def test_the_gradient_of_labels_may_replace_the_logits(shape, axis):
    inputs = SOFT.inputs(shape, axis) | {"axis": axis, "wrt": "labels"}
    expected = loss.value_and_grad(**inputs)
    assert_same_bits(loss.value_and_grad(**inputs, out=inputs["logits"]), expected)


@pytest.mark.parametrize("layout", WRITEABLE)
@pytest.mark.parametrize("in_place", [False, True])
def test_out_may_have_any_layout(layout, in_place):
    logits, labels = HARD.inputs((6, 70)).values()
    value, gradient = loss.value_and_grad(logits, labels)
    odd, out = layout(logits), layout(logits)
    found = loss.value_and_grad(out if in_place else odd, labels, out=out)
    assert found[0] == value and found[1] is out
    assert np.array_equal(out, gradient)
    assert np.array_equal(odd, logits)


@each_structure
@pytest.mark.parametrize("in_place", [False, True])
def test_a_bad_label_leaves_out_untouched(shape, axis, in_place):
    logits, labels = HARD.inputs(shape, axis).values()
    labels.flat[-1] = shape[axis]
    out = logits if in_place else np.full_like(logits, 7)
    before = out.copy()
    for reduction in "mean", "sum", "none":
        with pytest.raises(tvmops.InvalidArgumentError, match="a label must be"):
            loss.value_and_grad(logits, labels, axis=axis, reduction=reduction, out=out)
    assert_same_bits(out, before)


def test_out_may_not_overlap_an_input():
    memory = np.ones((7, 6), np.float32)
    logits, other, labels = memory[:6], np.ones((6, 6), np.float32), np.arange(6)
    for name, inputs, out in [
        ("logits", {"logits": logits, "labels": labels}, memory[1:]),
        ("logits", {"logits": logits, "labels": labels}, logits.T),
        ("logits", {"logits": logits, "labels": labels}, logits[::-1]),
        ("labels", {"logits": other, "labels": logits}, logits),
        ("labels", {"logits": logits, "labels": logits}, logits),
        ("weight", {"logits": other, "labels": labels, "weight": logits[2]}, logits),
        ("upstream", {"logits": other, "labels": labels, "upstream": logits[2]}, logits),
    ]:
        with pytest.raises(tvmops.InvalidArgumentError, match=f"out overlaps {name}"):
            loss.value_and_grad(**inputs, reduction="none", out=out)
    assert np.all(memory == 1)


def test_out_may_interleave_with_the_logits():
    inputs, memory = HARD.inputs((6, 6)), np.zeros((6, 12), np.float32)
    memory[:, ::2] = inputs["logits"]
    loss.value_and_grad(memory[:, ::2], inputs["labels"], out=memory[:, 1::2])
    assert_same_bits(memory[:, 1::2], loss.value_and_grad(**inputs)[1])
    assert_same_bits(memory[:, ::2], inputs["logits"])


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (np.zeros((3, 2), np.float32), r"shape \(3, 2\)"),
        (np.zeros((2, 3)), "is float64"),
        ([[0.0] * 3] * 2, "is a list"),
        (read_only(np.zeros((2, 3), np.float32)), "read-only"),
        (np.ndarray((2, 3), np.float32, bytearray(12), strides=(0, 4)), "broadcast"),
    ],
)
def test_an_unfit_out_is_refused(out, words):
    with pytest.raises(tvmops.InvalidArgumentError, match=f"out .*{words}"):
        loss.value_and_grad(**HARD.inputs((2, 3)), out=out)


def test_out_holds_one_gradient():
    with pytest.raises(tvmops.InvalidArgumentError, match="out holds one gradient"):
        loss.value_and_grad(**SOFT.inputs((2, 3)), wrt=(0, 1), out=np.zeros((2, 3), np.float32))


def test_signature_and_help():
    assert str(inspect.signature(loss)) == (
        "(logits, labels, *, weight=None, prior=None, label_smoothing=0.0, ignore_index=-100, "
        "reduction='mean', axis=-1, z_loss=0.0, softcap=None)"
    )
    page = pydoc.plain(pydoc.render_doc(loss))
    assert "softmax_with_cross_entropy(logits, labels, *, weight=None" in page
    assert "Cross-entropy between" in page


def test_the_operator_and_its_methods_pickle():
    inputs = HARD.inputs((2, 3))
    assert pickle.loads(pickle.dumps(loss)) is loss
    method = pickle.loads(pickle.dumps(loss.value_and_grad))
    assert_same_bits(method(**inputs), loss.value_and_grad(**inputs))
