"""`jvp` on NumPy arrays, and mutations of forward mode that the checker must catch."""

from dataclasses import replace

import numpy as np
import pytest
from declaring import assert_close, normal
from typed_operators import add_and_sum

import tvmops
from tvmops import te
from tvmops.frontend import lowering
from tvmops.ir.graph import TRUE, apply, walk
from tvmops.passes import fuse
from tvmops.runtime.derived import Mapped, Tangent
from tvmops.runtime.variant import plain_variant
from tvmops.transforms.derivatives import DERIVATIVES, SMOOTH

X = normal(2, 3)


def test_jvp():
    value, tangent = tvmops.transform.jvp(lambda a, b: te.sin(a) * b, X, 2.0, tangent=X)
    assert_close((value, tangent), (2 * np.sin(X), 2 * np.cos(X) * X))
    _, moved = add_and_sum.jvp(X, X, [True, False], tangent=(X, 2 * X), wrt=("x", "skip"))
    assert_close(moved[0], 3 * X * [[1], [0]])
    assert_close(moved[1], [12 * (X[0] ** 2).sum(), 0])
    assert moved[2] is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tangent": X[0]}, r"tangent of x is float64 with shape \(3,\)"),
        ({"tangent": X > 0}, "tangent of x is bool"),
        ({"tangent": X, "wrt": (0, 1)}, "tangent must be one too"),
        ({"tangent": X, "wrt": "keep"}, "holds bools"),
    ],
)
def test_a_wrong_tangent_is_named(given, message):
    with pytest.raises(tvmops.InvalidArgumentError, match=message):
        add_and_sum.jvp(X, X, [True, False], **given)


def wave():
    @tvmops.operator(x="n")
    def wave(x):
        return te.compute(x.shape, lambda i: te.sin(x[i]))

    return wave


@pytest.mark.parametrize(
    ("table", "name", "slope", "message"),
    [
        (SMOOTH, "sin", lambda y, x: [(TRUE, apply("cos", x), 1.0001)], "the tangent's product"),
        (DERIVATIVES, "cos", lambda y, x: [None], "the second derivative is wrong"),
    ],
)
def test_the_checker_catches_a_wrong_rule(monkeypatch, table, name, slope, message):
    tvmops.check_operator(wave(), shapes=[(9,)])
    monkeypatch.setitem(table, name, slope)
    lowering._lowered.cache_clear()
    try:
        with pytest.raises(tvmops.GradientError, match=message):
            tvmops.check_operator(wave(), shapes=[(9,)])
    finally:
        lowering._lowered.cache_clear()


def test_the_checker_catches_a_gradient_that_is_right_only_once():
    @(op := wave()).gradient
    def _(upstream, x):
        steps = te.compute(x.shape, lambda i: te.round(te.cos(x[i]) * 2.0**60) / 2.0**60)
        return {"x": te.compute(x.shape, lambda i: upstream[i] * steps[i])}

    with pytest.raises(tvmops.GradientError, match="the second derivative is wrong"):
        tvmops.check_operator(op, shapes=[(9,)])


@pytest.mark.parametrize("gradients", [(), ("q", "k", "v")])
@pytest.mark.parametrize(
    "mapped", [(), ("q", "tangent_q"), ("q", "k", "v", "tangent_q", "tangent_k", "tangent_v")]
)
def test_attentions_derivatives_store_no_scores(mapped, gradients):
    derived = tvmops.attention._derive(Tangent())
    derived = derived._derive(Mapped(mapped)) if mapped else derived
    variant = plain_variant(
        derived._signature, "float32", {f"tangent_{n}": None for n in "qkv"}, {}
    )
    program = derived._program(replace(variant, gradients=gradients))
    stored = [store.buffer for nest in fuse.nests(program.function) for store in nest.stores]
    sizes = [{node.data for node in walk(buffer.shape)} for buffer in stored]
    assert any("#queries" in own for own in sizes)
    assert not any({"#queries", "#keys"} <= own for own in sizes)
