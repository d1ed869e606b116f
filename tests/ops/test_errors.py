"""Bad input gets a typed error with a message for someone who has not read the code."""

import numpy as np
import pytest
from losses import HARD, STRUCTURES

import tvmops
from tvmops import softmax_with_cross_entropy as loss

LOGITS, LABELS = np.zeros((8, 10), np.float32), np.arange(8)


def message(function, *args, raises=tvmops.InvalidArgumentError, **kwargs):
    """Return what a refused call says after the operator's name."""
    with pytest.raises(raises) as caught:
        function(*args, **kwargs)
    assert isinstance(caught.value, tvmops.Error)
    name, _, text = str(caught.value).partition(": ")
    assert name == "softmax_with_cross_entropy"
    assert text.endswith(".") and "\n" not in text and "this kernel" not in text
    return text


@pytest.mark.parametrize(
    ("ours", "builtin"),
    [
        (tvmops.InvalidArgumentError, ValueError),
        (tvmops.UnavailableError, RuntimeError),
        (tvmops.UnsupportedError, NotImplementedError),
        (tvmops.CorruptFileError, ValueError),
        (tvmops.GradientError, AssertionError),
    ],
)
def test_error_classes(ours, builtin):
    assert issubclass(ours, tvmops.Error) and issubclass(ours, builtin)


@pytest.mark.parametrize(
    "call", [loss, loss.value_and_grad, loss.vjp], ids=["call", "fused", "vjp"]
)
def test_the_documented_messages(call):
    assert message(call, LOGITS, [0, 1, -100, 10, 4, 11, 6, 7]) == (
        "labels[3] is 10, but logits has 10 classes, so a label must be from 0 to 9, or "
        "ignore_index (-100)."
    )
    assert message(call, LOGITS, np.zeros(8)) == (
        "labels is float64, so it is read as soft labels and needs shape (8, 10), but has shape "
        "(8,). For class indices, pass integers."
    )


@pytest.mark.parametrize(("shape", "axis"), STRUCTURES.values(), ids=STRUCTURES)
@pytest.mark.parametrize("label", [-1, -101, 2**31, 2**32, 2**32 - 100, 2**63 - 1, -(2**63)])
def test_a_bad_label_is_given_with_its_position(shape, axis, label):
    inputs = HARD.inputs(shape, axis)
    inputs["labels"].flat[-1] = label
    last = [size - 1 for size in inputs["labels"].shape]
    for call in loss, loss.value_and_grad:
        assert message(call, **inputs, axis=axis).startswith(f"labels{last} is {label}, ")


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_an_unsigned_label_does_not_wrap_into_ignore_index(dtype):
    labels = np.array([-100]).astype(dtype)
    assert message(loss, LOGITS[:1], labels).startswith(f"labels[0] is {labels[0]}, ")


def test_no_label_is_valid_without_classes():
    assert "has 0 classes" in message(loss, np.zeros((1, 0), np.float32), [0])


BAD_ARGUMENTS = [
    *(
        ({"logits": LOGITS.astype(dtype)}, f"logits is {dtype}")
        for dtype in ("int64", "uint8", "bool", "complex64", "object")
    ),
    ({"logits": "text"}, "logits is text"),
    ({"logits": [[1.0, 2.0], [3.0]]}, "logits cannot be read"),
    ({"logits": np.float32(1)}, "logits is a single number"),
    ({"logits": np.ma.masked_equal(LOGITS, 0)}, "logits is a masked array"),
    ({"labels": LABELS > 3}, "labels is bool"),
    ({"labels": LOGITS.astype(complex)}, "labels is complex128"),
    ({"labels": LABELS[:7]}, "has shape (7,)"),
    ({"labels": LABELS[None]}, "has shape (1, 8)"),
    ({"labels": 3}, "has shape ()"),
    ({"labels": LOGITS.astype(int)}, "For soft labels, pass floats"),
    ({"labels": LOGITS[:1]}, "has shape (1, 10)"),
    ({"labels": [2**64] * 8}, "labels is"),
    ({"ignore_index": 0, "labels": [-100] * 8}, "or ignore_index (0)"),
    *(
        ({name: table}, f"{name} {found}")
        for name in ("weight", "prior")
        for table, found in [
            (np.ones(9), "has shape (9,)"),
            (np.ones(11), "has shape (11,)"),
            (np.ones((8, 10)), "has shape (8, 10)"),
            (1.0, "has shape ()"),
            (np.ones(10, np.int64), "is int64"),
        ]
    ),
    *(
        ({name: value}, f"{name} is {value!r}")
        for name, values in {
            "label_smoothing": [-0.1, 1.1, np.nan, "0.1", None, True, [0.1]],
            "z_loss": [-1e-9, np.nan, np.inf],
            "softcap": [0, 0.0, -1.0, np.nan, 1j],
            "reduction": ["average", "Mean", None, 1],
            "axis": [2, -3, 1.0, None, (0, 1)],
            "ignore_index": [0.5, None, 2**63],
        }.items()
        for value in values
    ),
]


@pytest.mark.parametrize(("changes", "words"), BAD_ARGUMENTS, ids=[w for _, w in BAD_ARGUMENTS])
def test_a_bad_argument_is_named(changes, words):
    assert words in message(loss, **{"logits": LOGITS, "labels": LABELS} | changes)


def test_an_earlier_call_does_not_let_an_equal_value_of_the_wrong_type_pass():
    loss(LOGITS, LABELS, axis=1)
    assert "axis is 1.0" in message(loss, LOGITS, LABELS, axis=1.0)
    assert "axis is True" in message(loss, LOGITS, LABELS, axis=True)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((LOGITS,), {}, "labels is missing"),
        ((LOGITS, LABELS, np.ones(10)), {}, "at most 2"),
        ((LOGITS, LABELS), {"labels": LABELS}, "labels is given twice"),
        ((LOGITS, LABELS), {"smoothing": 0.1}, "no argument named smoothing"),
    ],
)
def test_a_malformed_call_is_a_type_error(args, kwargs, words):
    assert words in message(loss, *args, **kwargs, raises=TypeError)


@pytest.mark.parametrize("call", [loss.value_and_grad, loss.vjp], ids=["fused", "vjp"])
def test_only_logits_and_soft_labels_have_gradients(call):
    for name in "weight", "prior":
        for table in {}, {name: np.ones(10)}:
            text = message(call, LOGITS, LABELS, **table, wrt=name, raises=tvmops.UnsupportedError)
            assert f"{name} has no gradient" in text
    assert "holds integers" in message(call, LOGITS, LABELS, wrt="labels")
    for wrt in "x", "axis", 4, -1, (), ("logits", 0), True, None:
        assert f"wrt is {wrt!r}" in message(call, LOGITS, LABELS, wrt=wrt)


@pytest.mark.parametrize(
    ("reduction", "upstream"),
    [("mean", np.ones(8)), ("none", np.ones(7)), ("none", LOGITS), ("none", LABELS), ("sum", 1j)],
)
def test_a_bad_upstream(reduction, upstream):
    text = message(loss.value_and_grad, LOGITS, LABELS, reduction=reduction, upstream=upstream)
    assert text.startswith("upstream is ")
    assert message(loss.vjp(LOGITS, LABELS, reduction=reduction)[1], upstream) == text
