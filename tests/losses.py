"""Inputs for the loss, and assertions on its results."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmops import softmax_with_cross_entropy as loss
from tvmops.check.compare import errors
from tvmops.check.samples import make_inputs
from tvmops.runtime.dtypes import numpy_type

CASES = json.loads((Path(__file__).parent / "ops" / "cases.json").read_text())
# One rounding of a result: relative, and absolute among the smallest numbers.
ROUNDING = {"float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 0.0)}
# A shape and class axis for each way of looping: narrow, wide, huge and strided rows.
STRUCTURES = {
    "narrow": ((37, 10), -1),
    "wide": ((19, 203), -1),
    "huge": ((3, 70001), -1),
    "strided": ((2, 11, 21), 1),
}


@dataclass(frozen=True)
class Kind:
    """The calls that share two kernels. Each kind costs two compiles, so tests reuse them."""

    dtype: str = "float32"
    soft: str | None = None
    tables: tuple[str, ...] = ()
    softcap: bool = False

    def __str__(self):
        labels = f"soft_{self.soft}" if self.soft else "hard"
        return "-".join([self.dtype, labels, *self.tables, *["softcap"] * self.softcap])

    def inputs(self, shape, axis=-1, seed=0):
        extra = dict.fromkeys(self.tables) | {"labels": self.soft}
        return make_inputs(
            loss, np.random.default_rng(seed), shape, self.dtype, extra, {"axis": axis}
        )

    @property
    def options(self):
        return {"softcap": 8.0} if self.softcap else {}


BOTH = ("weight", "prior")
HARD, SOFT = Kind(), Kind(soft="float32")
FULL_HARD, FULL_SOFT = Kind("float32", None, BOTH, True), Kind("float32", "float32", BOTH, True)
KINDS = [
    HARD,
    SOFT,
    FULL_HARD,
    FULL_SOFT,
    Kind(tables=("weight",)),
    Kind(tables=("prior",)),
    Kind(softcap=True),
    Kind("float32", "float64", ("prior",)),
    Kind("float64"),
    Kind("float64", "float64"),
    Kind("float64", None, BOTH, True),
    Kind("float64", "float16", BOTH, True),
    Kind("float16"),
    Kind("float16", "bfloat16", ("weight",), True),
    Kind("bfloat16", None, BOTH),
    Kind("bfloat16", "float32"),
]


def assert_accurate(inputs, options, upstream=1.0, operator=loss):
    """Assert that the value and every gradient are within the stated error of the reference."""
    shares = errors(operator, loss, inputs, options, upstream)
    assert max(shares.values()) <= 1, f"{shares} with {options}"


def assert_same_bits(found, expected):
    """Assert that two results, or tuples of them, have the same type, shape and bits."""
    if isinstance(expected, tuple):
        assert isinstance(found, tuple), type(found)
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found, expected)
    assert found.tobytes() == expected.tobytes(), (found, expected)


def assert_within(found, exact, limit):
    assert np.shape(found) == np.shape(exact), (found, exact)
    error = np.abs(np.asarray(found, np.float64) - exact)
    assert np.all(error <= limit), f"found {found}, expected {exact} within {limit}"


def assert_case(operator, case, repeat=1):
    """Assert an entry of cases.json. Repeating its rows keeps a mean and divides the gradient."""
    dtype, options = case["dtype"], dict(case["options"])
    logits = np.array(case["logits"], object).astype(float).astype(numpy_type(dtype))
    labels = np.array(case["labels"])
    labels = labels.astype(logits.dtype) if labels.ndim == 2 else labels
    logits, labels = logits.repeat(repeat, 0), labels.repeat(repeat, 0)
    upstream = options.pop("upstream", None)
    wrt = ("logits", "labels") if "d_labels" in case else ("logits",)
    real, of_loss, of_element = (
        ("float64", 1e-12, 1e-12) if dtype == "float64" else ("float32", 1e-5, 2e-5)
    )
    printed = 0.5e-12  # The file gives twelve decimals.

    fused = operator.value_and_grad(logits, labels, **options, wrt=wrt, upstream=upstream)
    value, pullback = operator.vjp(logits, labels, **options, wrt=wrt)
    for found in (operator(logits, labels, **options), fused[0], value):
        assert found.dtype == real, found.dtype
        assert_within(found, case["loss"], of_loss * np.maximum(1, case["loss"]) + printed)
    for gradients in (fused[1], pullback(upstream)):
        for name, found in zip(wrt, gradients, strict=True):
            exact = np.repeat(case[f"d_{name}"], repeat, 0) / repeat
            relative = of_element + ROUNDING.get(dtype, (0, 0))[0]
            assert found.dtype == dtype, found.dtype
            assert_within(found, exact, relative * np.abs(exact) + printed * (exact != 0))
