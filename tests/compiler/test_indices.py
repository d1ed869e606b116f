"""Computed indices: their gradients take linear work, and their loads take vectors."""

import math
import re

import numpy as np
import pytest
import torch
from declaring import assert_like_torch, normal, of_rows, over
from tvm import topi

import tvmops
from tvmops import te
from tvmops.check.interpreter import Interpreter
from tvmops.runtime.variant import Variant


def gradient_program(op, **types):
    wrt = tuple(name for name, dtype in types.items() if dtype == "float64")
    return op._program(Variant(tuple(types.items()), (), wrt))


def where(test, a, b):
    return (
        torch.where(test, a, b) if isinstance(test, torch.Tensor) else te.if_then_else(test, a, b)
    )


# From the column, the row's size and an option to the index, and whether that can be inverted.
INDICES = {
    "reversed": (lambda c, n, k: n - 1 - c, True),
    "rolled": (lambda c, n, k: (c + k) % n, True),
    "other half": (lambda c, n, k: where(c < n // 2, c + n // 2, c - n // 2), True),
    "clamped": (lambda c, n, k: where(c + k < n, c + k, n - 1), True),
    "in runs": (lambda c, n, k: c // k, True),
    "in threes": (lambda c, n, k: (c + 1) // 3, True),
    "repeated": (lambda c, n, k: c % 3, True),
    "squared": (lambda c, n, k: c * c % n, False),
}


def picking(index):
    @tvmops.operator(x="rows cols")
    def picked(x, *, k=1):
        return te.compute(x.shape, lambda r, c: te.sin(x[r, index(c, x.shape[1], k)]) * x[r, c])

    return picked


@pytest.mark.parametrize("name", INDICES)
def test_the_gradient_through_an_index(name):
    index, inverted = INDICES[name]
    op = picking(index)

    def reference(x, k):
        return x[:, index(torch.arange(x.shape[1]), x.shape[1], k)].sin() * x

    for shape, k in [((2, 1), 1), ((40, 5), 2), ((3, 67), 1), ((3, 67), 20), ((2, 300), 500)]:
        assert_like_torch(op, reference, normal(*shape), k=k)
    program = gradient_program(op, x="float64")
    assert any(stage.kind == "scatter" for stage in program.function.stages) != inverted
    assert Interpreter(program, {"#rows": 10, "#cols": 1000, "k": 7}).points() < 4 * 10 * 1000


@pytest.mark.parametrize("k", [0, -2])
def test_a_divisor_that_is_not_positive(k):
    @tvmops.operator(x="n")
    def first_or_nothing(x, *, k=1):
        return te.compute(x.shape, lambda i: te.if_then_else(i // k >= 0, x[i // k], 0))

    assert first_or_nothing.value_and_grad(normal(5), k=k)[1].tolist() == [
        1 if k else 5,
        0,
        0,
        0,
        0,
    ]


@tvmops.operator(x="rows cols", places="int n")
def picked_sums(x, places):
    sums = of_rows(te.sum, x, lambda r, k, value: value * value)
    return te.compute(places.shape, lambda i: te.if_then_else(places[i] < 0, 0, sums[places[i]]))


def test_a_sum_that_is_read_at_a_gathered_index(on_target):
    def reference(x, places):
        return torch.where(places < 0, 0, (x * x).sum(1)[places])

    places = np.random.default_rng(0).integers(-1, 30, 200)
    assert_like_torch(on_target(picked_sums), reference, normal(30, 40), places)
    program = gradient_program(picked_sums, x="float64", places="int64")
    assert Interpreter(program, {"#rows": 5000, "#cols": 8, "#n": 5000}).points() == 5000 * 8


def test_an_embedding(on_target):
    @tvmops.operator(table="words width", tokens="int *n")
    def embedded(table, tokens):
        return te.compute((tokens.shape[0], table.shape[1]), lambda i, c: table[tokens[i], c])

    for width in 3, 300:
        tokens = np.random.default_rng(0).integers(0, 11, (4, 9))
        assert_like_torch(on_target(embedded), lambda t, i: t[i], normal(11, width), tokens)
    # In float32, adding these one by one would be off by 1%.
    upstream = np.full((1_000_000, 1), 0.1, np.float32)
    table, tokens = np.ones((2, 1), np.float32), np.zeros(len(upstream), int)
    gradient = embedded.value_and_grad(table, tokens, upstream=upstream)[1]
    np.testing.assert_allclose(gradient, [[1e5], [0]], rtol=1e-6)


@tvmops.operator(x="batch channels height length", gain="channels")
def group_norm(x, gain, *, groups=2):
    batch, channels, height, length = x.shape
    te.require(channels % groups == 0, "groups must divide the channels")
    width = channels // groups

    def mean(term):
        k, h, w = (te.reduce_axis((0, size)) for size in (width, height, length))
        total = te.compute(
            (batch, groups), lambda n, g: te.sum(term(n, g, x[n, g * width + k, h, w]), [k, h, w])
        )
        return lambda n, g: total[n, g] / (width * height * length)

    centre = mean(lambda n, g, value: value)
    spread = mean(lambda n, g, value: te.power(value - centre(n, g), 2))
    return te.compute(
        x.shape,
        lambda n, c, h, w: (
            (x[n, c, h, w] - centre(n, c // width))
            * te.rsqrt(spread(n, c // width) + 1e-5)
            * gain[c]
        ),
    )


def test_group_norm(on_target):
    def reference(x, gain, groups):
        return torch.nn.functional.group_norm(x, groups, gain)

    for x, groups in [
        (normal(2, 6, 3, 5), 3),
        (normal(3, 4, 9, 15)[:, :, 1:, :-1], 1),
        (normal(1, 40, 2, 1), 20),
    ]:
        assert_like_torch(on_target(group_norm), reference, x, normal(x.shape[1]), groups=groups)
    sizes = {"#batch": 2, "#channels": 64, "#height": 8, "#length": 8, "groups": 4}
    program = gradient_program(group_norm, x="float64", gain="float64")
    assert Interpreter(program, sizes).points() == 2 * 64 * 8 * 8


def test_reshaping_and_back(on_target):
    @tvmops.operator(x="a b c")
    def folded(x):
        a, b, c = x.shape
        flat = topi.reshape(x, (a * b, c))
        sums = of_rows(te.sum, flat)
        scaled = te.compute(flat.shape, lambda r, k: flat[r, k] * sums[r])
        return topi.reshape(scaled, (c, b, a))

    def reference(x):
        return (x * x.sum(-1, keepdim=True)).reshape(x.shape[::-1])

    for shape in (2, 3, 40), (20, 1, 3), (2, 0, 3):
        assert_like_torch(on_target(folded), reference, normal(*shape))
    assert Interpreter(
        gradient_program(folded, x="float64"), {"#a": 9, "#b": 8, "#c": 7}
    ).points() <= math.prod((9, 8, 7))


def test_a_stored_stage_is_checked_only_where_it_is_used(on_target):
    @tvmops.operator(x="n")
    def steps(x, *, count=1):
        dear = te.compute(x.shape, lambda i: te.tanh(te.exp(te.sin(x[i + 1]))), "dear")
        return te.compute((count,), lambda i: dear[i] + dear[i + 1] + dear[i + 2])

    def reference(x, count):
        return x[1:].sin().exp().tanh().unfold(0, 3, 1).sum(1)[:count]

    assert len(steps._program(Variant((("x", "float64"),))).function.stages) > 1
    assert_like_torch(on_target(steps), reference, normal(40), count=37)
    with pytest.raises(tvmops.InvalidArgumentError, match="reads outside x"):
        steps(normal(40), count=38)
    if on_target(steps) is not steps:
        assert np.isnan(on_target(steps)(normal(40), count=38)[-1])


def test_a_shifted_index_is_loaded_as_a_vector(command, tmp_path):
    (tmp_path / "shifted.py").write_text(
        "import tvmops\nfrom tvmops import te\n"
        "@tvmops.operator(x='rows cols')\n"
        "def gated(x):\n"
        "    half = x.shape[1] // 2\n"
        "    return te.compute((x.shape[0], half), lambda r, c: x[r, c + 1] * x[r, c + half])\n"
    )
    name = f"{tmp_path}/shifted.py:gated"
    loops = command("show", name, "--stage", "schedule", "--target", "x86-64-v3")[1]
    body = next(text for text in loops.split("def main") if "for wide_rows" in text)
    assert len(re.findall(r"= x\w*\[T\.Ramp\(.*, T\.int64\(1\), 8\)\]", body)) >= 2
    assert "scalar" not in command("show", name, "--shape", "64x4096")[1]


def test_a_window_whose_step_is_an_option(on_target):
    @tvmops.operator(x="n", w="taps")
    def strided(x, w, *, step=1):
        count = (x.shape[0] - w.shape[0]) // te.max(step, 1) + 1
        return te.compute(
            (count,), lambda i: over(te.sum, w.shape[0], lambda k: x[i * step + k] * w[k])
        )

    for step in 1, 3:
        assert_like_torch(
            on_target(strided),
            lambda x, w, step: x.unfold(0, 4, step) @ w,
            normal(50),
            normal(4),
            step=step,
        )
