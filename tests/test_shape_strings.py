"""Any text gives a result or InvalidArgumentError, as a declaration's shape or as `--shape`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tvmops.bench.shapes import read_shape
from tvmops.cli import selection
from tvmops.runtime import coherence


def texts(*pieces):
    piece = st.sampled_from([*pieces, "0", "7", "9" * 18, "9" * 5000, "²", "٣", "-"])
    return st.lists(piece | st.sampled_from(pieces) | st.text(max_size=2), max_size=7).map("".join)


def body(x, y):
    return x


DECLARED = texts("rows ", "cols ", "*", "int ", "3 ", " ", "float")
OPERATORS = [tvmops.softmax, tvmops.prelu, tvmops.operator(x="*rows 3", y="classes")(body)]


@settings(max_examples=300)
@given(DECLARED, DECLARED)
def test_a_declaration(x, y):
    try:
        declared = tvmops.operator(x=x, y=y)(body)
    except tvmops.InvalidArgumentError as error:
        assert str(error).startswith("body: ")
    else:
        coherence.check_signature(declared._signature)  # So a bundle could hold it.


@settings(max_examples=500)
@given(
    st.sampled_from(OPERATORS),
    texts("3", "2x", "rows=2", "classes=4", "x=5", "alpha=", ",", "x"),
    st.integers(-3, 3),
)
def test_the_flag(operator, text, axis):
    try:
        selection.shapes(operator, [text], [operator], axis)
    except tvmops.InvalidArgumentError as error:
        assert str(error).startswith(f"{operator.__name__}: ")
    else:
        shape, others = read_shape(operator._signature, text, axis)
        for sizes in (shape, *others.values()):
            assert np.broadcast_to(0.0, sizes).shape == sizes


def test_the_limits():
    tvmops.operator(x="a " * 64, y="9" * 18)(body)
    for x, words in ("a " * 65, "at most 64"), ("9" * 19, "is not an axis"):
        with pytest.raises(tvmops.InvalidArgumentError, match=words):
            tvmops.operator(x=x, y="")(body)
    assert selection.shapes(tvmops.softmax, ["1x" * 63 + "9" * 18], [], -1)
    for text in "1x" * 64 + "1", "2x" + "9" * 18:
        with pytest.raises(tvmops.InvalidArgumentError, match="at most 64 axes and 1e"):
            selection.shapes(tvmops.softmax, [text], [], -1)
