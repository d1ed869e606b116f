"""A mistake in a declaration is a typed error that names the operator and says what to write."""

import math
from typing import Literal

import numpy as np
import pytest
from tvm import te, tirx

import tvmops
from tvmops import InvalidArgumentError, UnsupportedError

X = np.ones((2, 3), np.float32)


def declared(body):
    @tvmops.operator(x="*rows cols")
    def mine(x, *, count=2):
        return body(x, count)

    return mine


def each(element):
    return lambda x, _: te.compute(x.shape, lambda r, c: element(x[r, c]))


def along(reduce):
    def body(x, _):
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute(x.shape[:1], lambda r: reduce(x[r, k], k))

    return body


MISTAKES = {
    "if": (each(lambda v: v if v > 0 else 0), "te.if_then_else"),
    "if ==": (each(lambda v: 1.0 if v == 0 else v), "te.if_then_else"),
    "if !=": (each(lambda v: 1.0 if v + 1 != 0 else v), "te.if_then_else"),
    "if on an option": (lambda x, count: x if count == 2 else x + 1, "te.if_then_else"),
    "and": (each(lambda v: te.if_then_else(v > 0 and v < 1, v, 0)), "te.all"),
    "max": (each(lambda v: max(v, 0)), "te.max(a, b)"),
    "**": (each(lambda v: v**2), "te.power"),
    "2 **": (each(lambda v: 2 ** (v + 1)), "te.power"),
    "abs": (each(lambda v: abs(v)), "te.abs"),
    "np.exp": (each(lambda v: np.exp(v)), "te.exp"),
    "np.maximum": (each(lambda v: np.maximum(v + 1, 0)), "NumPy"),
    "np.where": (each(lambda v: np.where(v > 0, v, 0)), "NumPy"),
    "np.sum": (lambda x, _: np.sum(x), "NumPy"),
    "np.exp of a tensor": (lambda x, _: np.exp(x), "NumPy"),
    "sum": (lambda x, _: te.compute(x.shape[:1], lambda r: sum(x[r])), "te.sum"),
    "math.exp": (each(lambda v: math.exp(v)), "te.exp"),
    "%": (each(lambda v: v % 2), "te.fmod"),
    "a mean in one stage": (along(lambda v, k: te.sum(v, k) / 3), "te.compute of its own"),
    "a forgotten reduction": (along(lambda v, k: v), "inside the reduction"),
    "range": (lambda x, _: [x for _ in range(x.shape[1])], "te.reduce_axis"),
    "int / int": (lambda x, _: te.compute(x.shape, lambda r, c: c / x.shape[1]), "//"),
    "too few indices": (lambda x, _: te.compute(x.shape, lambda r, c: x[r] + 1), "2 index"),
    "a float index": (lambda x, _: te.compute(x.shape, lambda r, c: x[r, x[r, c]]), "int"),
    "no return": (lambda x, _: None, "one tensor"),
    "a list of results": (lambda x, _: [x, x], "a tuple, or one tensor"),
    "an own placeholder": (lambda x, _: te.placeholder((3,), "float32"), "parameter"),
    "an extern call": (each(lambda v: tirx.call_pure_extern(v.dtype, "lgammaf", v)), "functions"),
    "a narrow integer": (each(lambda v: v.astype("uint8")), "int32"),
    "te.exp of a tensor": (lambda x, _: te.exp(x), "inside te.compute"),
    "a slice": (lambda x, _: te.compute(x.shape[:1], lambda r: x[r, :] + 1), "te.reduce_axis"),
    "axis=1": (along(lambda v, k: te.sum(v, axis=1)), "not a number"),
    "no axis": (along(lambda v, k: te.sum(v)), "axis=k"),
    "a method": (each(lambda v: (v + 1).exp()), "te.exp(x)"),
    "round": (each(round), "te.round"),
    "a negated test": (each(lambda v: -(v > 0)), "astype"),
    "a negative index": (lambda x, _: te.compute(x.shape[:1], lambda r: x[r, -1]), "- 1"),
    "a misspelt name": (each(lambda v: te.relu(v)), "relu"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_in_the_body(case, capfd):
    body, advice = MISTAKES[case]
    with pytest.raises(UnsupportedError) as caught:
        declared(body)(X)
    message = str(caught.value)
    assert message.startswith("mine: ") and message.endswith(".") and "\n" not in message
    assert advice in message
    assert "Check failed" not in message and caught.value.__cause__ is None
    assert not capfd.readouterr().err


def test_the_message_gives_the_line():
    with pytest.raises(UnsupportedError, match=r"test_mistakes.py, line \d+ \(.*v\*\*2"):
        declared(MISTAKES["**"][0])(X)


def test_tvm_is_unchanged_outside_a_declaration():
    with pytest.raises(UnsupportedError):
        declared(MISTAKES["if =="][0])(X)
    assert not te.var("a") == te.var("b")  # noqa: SIM201
    assert str(te.const(0.1).ty.dtype) == "int32"


def test_a_body_may_refuse_its_options():
    @tvmops.operator(x="n")
    def mine(x, *, mode="same"):
        if mode != "same":
            raise ValueError(f"no mode {mode}")
        return x

    with pytest.raises(InvalidArgumentError, match=r"^mine: .*no mode other\.$"):
        mine(X[0], mode="other")


def test_a_function_with_no_derivative_has_a_value_and_no_gradient():
    mine = declared(each(lambda v: tirx.nextafter(v, v + 1) + v))
    assert (mine(X) == np.nextafter(X, 2) + X).all()
    with pytest.raises(UnsupportedError, match=r"^mine: nextafter has no derivative.*by hand"):
        mine.value_and_grad(X)


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        (lambda g, x: {}, "no gradient for x"),
        (lambda g, x: g, "must return a dict"),
        (lambda g, x: {"x": te.compute(x.shape[:1], lambda r: g[r, 0])}, "shape of x"),
    ],
)
def test_a_mistake_in_a_gradient_written_by_hand(written, problem):
    mine = declared(each(te.exp))
    mine.gradient(lambda upstream, x, *, count: written(upstream, x))
    with pytest.raises(UnsupportedError, match=f"^mine: .*{problem}"):
        mine.value_and_grad(X)


@pytest.mark.parametrize(
    "function", [lambda x, *, count: 0, lambda x, upstream, count: 0, lambda g, x: 0]
)
def test_a_gradient_function_with_the_wrong_parameters(function):
    with pytest.raises(InvalidArgumentError, match=r"must take \(upstream, x, \*, count\)"):
        declared(each(te.exp)).gradient(function)


def plain(x, y): ...
def positional(x, eps=1e-6): ...
def starred(x, **options): ...
def reserved(x, *, out=1.0): ...
def listed(x, *, sizes=(1, 2)): ...
def mistyped(x, *, count: int = 0.5): ...
def outside(x, *, mode: Literal["a", "b"] = "c"): ...


@pytest.mark.parametrize(
    ("body", "shapes", "problem"),
    [
        (plain, {"x": "rows, cols", "y": "n"}, "'rows,' is not an axis"),
        (plain, {"x": "rows int", "y": "n"}, "'int' is not an axis"),
        (plain, {"x": "... n", "y": "n"}, "is not an axis"),
        (plain, {"x": "*a *b", "y": "n"}, "only one axis"),
        (plain, {"x": "*rows", "y": "rows"}, r"both rows and \*rows"),
        (plain, {"x": (2, 3), "y": "n"}, "must be a string"),
        (plain, {"x": "n"}, "y has no shape string"),
        (plain, {"x": "n", "y": "n", "z": "n"}, "shape string for z"),
        (plain, {"x": "int n", "y": "int n"}, "floats"),
        (positional, {"x": "n"}, r"after a \*"),
        (starred, {"x": "n"}, "a name of its own"),
        (reserved, {"x": "n"}, "Rename"),
        (listed, {"x": "n"}, "tuple"),
        (mistyped, {"x": "n"}, "must be an integer"),
        (outside, {"x": "n"}, "'a' or 'b'"),
    ],
)
def test_a_mistake_in_the_parameters(body, shapes, problem):
    with pytest.raises(InvalidArgumentError, match=f"^{body.__name__}: .*{problem}"):
        tvmops.operator(**shapes)(body)


def test_the_decorator_needs_its_shapes():
    with pytest.raises(InvalidArgumentError, match=r"^plain: .*shape string"):
        tvmops.operator(plain)


@pytest.mark.parametrize(
    "size", [lambda n: n >> 1, lambda n: n ^ 1, lambda n: (n > 1).astype("int64")]
)
def test_a_size_that_is_no_formula(size):
    mine = declared(lambda x, _: te.compute((size(x.shape[1]),), lambda c: x[0, c]))
    with pytest.raises(UnsupportedError, match=r"^mine: a stage's size uses a shift"):
        mine(X)
