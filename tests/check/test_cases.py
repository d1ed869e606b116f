"""The cases made for users' operators. Nothing here compiles."""

import math
from typing import Literal

import numpy as np
import pytest
from tvm import te

import tvmops
from tvmops.check.cases import MOST_POINTS, Cases
from tvmops.check.compare import share_of_limit


def cases(operator, **settings):
    source = Cases(operator, 0, settings)
    return list(source.of(source.groups[0]))


def shapes(operator, name):
    return [case.inputs[name].shape for case in cases(operator)]


@tvmops.operator(ids="int *rows", table="vocabulary width")
def embed(ids, table):
    return te.compute((ids.shape[0], table.shape[1]), lambda r, c: table[ids[r], c])


@tvmops.operator(x="")
def square(x):
    return x() * x()


@tvmops.operator(x="batch n 3")
def nearest(x):
    j, k = te.reduce_axis((0, x.shape[1])), te.reduce_axis((0, 3))
    shape = (*x.shape[:2], x.shape[1])
    dots = te.compute(shape, lambda b, i, m: te.sum(x[b, i, k] * x[b, m, k], axis=k))
    return te.compute(x.shape[:2], lambda b, i: te.max(dots[b, i, j], axis=j))


@tvmops.operator(x="rows cols")
def third(x):
    return te.compute(x.shape[:1], lambda r: x[r, 2])


def test_an_integer_first_input_indexes_a_table_of_every_size():
    assert (2, 65539) in shapes(embed, "table")
    for case in cases(embed):
        ids, table = case.inputs.values()
        gradient = np.zeros(table.shape)
        np.add.at(gradient, ids, case.upstream)
        np.testing.assert_array_equal(case.value.value, table[ids])
        np.testing.assert_allclose(case.gradients["table"].value, gradient, atol=1e-12)


def test_a_single_number():
    (case,) = cases(square)
    assert case.gradients["x"].value == pytest.approx(2 * case.inputs["x"] * case.upstream)


def test_a_quadratic_operator_gets_shorter_rows_and_keeps_its_fixed_axis():
    found = shapes(nearest, "x")
    assert {shape[2] for shape in found} == {3}
    assert MOST_POINTS / 8 < max(math.prod(shape) * shape[1] for shape in found) <= MOST_POINTS


def test_shapes_that_the_operator_refuses_are_left_out():
    assert min(columns for _, columns in shapes(third, "x")) == 3


@pytest.mark.parametrize("function", [te.log, te.asin, te.acosh, lambda x: te.log(1 / x - 1)])
def test_inputs_move_into_the_domain(function):
    @tvmops.operator(x="n")
    def mapped(x):
        return te.compute(x.shape, lambda i: function(x[i]))

    assert all(result.telling.all() for case in cases(mapped) for result in case.results)


def test_each_variant_that_the_body_accepts_is_tried():
    @tvmops.operator(x="4", bias="4")
    def varied(x, bias=None, *, how: Literal["a", "b"], flip=False, cap=None, n: int):
        if flip and how == "b":
            raise tvmops.InvalidArgumentError("varied: b cannot be flipped.")
        return te.compute(x.shape, lambda i: x[i] * n)

    assert {tuple(case.options.values()) for case in cases(varied)} == {
        (how, flip, cap, 2)
        for how, flip in [("a", False), ("a", True), ("b", False)]
        for cap in (None, 0.5)
    }
    source = Cases(varied, 0, {"cap": 3.0})
    assert "checked with n=2." in source.notes[0]
    assert {str(group) for group in source.groups} == {"-", "bias", "bias:float32"}
    with pytest.raises(tvmops.InvalidArgumentError, match="cannot be flipped"):
        Cases(varied, 0, {"how": "b", "flip": True})


def test_rounding_may_cross_a_jump_only_next_to_it():
    @tvmops.operator(x="2")
    def stepped(x):
        return te.compute(x.shape, lambda i: te.if_then_else(x[i] * 3 > 1, x[i] + 5, x[i]))

    @stepped.samples
    def samples(rng, sizes, dtype):
        return np.array([1 / 3, 0.3334], dtype)

    (case,) = cases(stepped)
    x, exact = case.inputs["x"], case.value
    assert share_of_limit(np.where(x * np.float32(3) > 1, x + 5, x), exact.value, exact.limit) <= 1
    assert exact.value[0] > 5 and exact.limit[1] < 2e-4
