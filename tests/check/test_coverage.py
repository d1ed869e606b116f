"""The checker finds valid sizes, says what it covered, and catches subtle faults."""

import json
import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from declaring import of_rows, over
from tvm import te

import tvmops
from tvmops.check import choices
from tvmops.check.cases import Cases
from tvmops.check.compare import share_of_limit
from tvmops.frontend import lowering
from tvmops.ir.axes import rename
from tvmops.ir.graph import reduce, substitute
from tvmops.transforms import adjoint


@pytest.fixture(autouse=True)
def _only_float32(monkeypatch):
    monkeypatch.setattr(choices, "FLOATS", ["float32"])
    groups = choices.groups
    monkeypatch.setattr(choices, "groups", lambda *arguments: groups(*arguments)[:1])


def cases(operator, **options):
    source = Cases(operator, 0, options)
    return [case for case in source.of(source.groups[0]) if case.value.value.size]


def matched_filter(name):
    def body(x, w):
        count, taps = x.shape[0] - w.shape[0] + 1, w.shape[0]
        sums = te.compute((count,), lambda i: over(te.sum, taps, lambda k: x[i + k] * w[k]))
        return te.compute((), lambda: over(te.max, count, lambda i: sums[i]))

    body.__name__ = name  # So that each has kernels of its own.
    return tvmops.operator(x="n", w="taps")(body)


@pytest.mark.thorough
def test_a_sum_that_is_computed_twice_is_caught(monkeypatch):
    tvmops.check_operator(matched_filter("once"))

    def backwards(hold, node):
        body, along = node.args
        return hold(reduce(node.op, substitute(body, {along: along.extent - 1 - along}), along))

    monkeypatch.setattr(
        adjoint, "rename", lambda a, b, hold: rename(a, b, partial(backwards, hold))
    )
    lowering._lowered.cache_clear()
    with pytest.raises(tvmops.GradientError):
        tvmops.check_operator(matched_filter("twice"))


def test_an_argmax_must_be_exact():
    @tvmops.operator(x="*rows cols")
    def argmax(x):
        top = of_rows(te.max, x)
        return of_rows(te.min, x, lambda r, k, value: te.if_then_else(value == top[r], k, 2**40))

    argmax.reference(lambda x: x.argmax(1))
    tvmops.check_operator(argmax)
    exact = cases(argmax)[-1].value
    rounded = exact.value.astype(ml_dtypes.bfloat16)
    for wrong in rounded, rounded.astype(np.int64), exact.value + 1:
        assert share_of_limit(wrong, exact.value, exact.limit) > 1
    argmax.reference(lambda x: x.argmax(1) + (x.shape[1] > 60000))
    with pytest.raises(AssertionError, match="the value"):
        tvmops.check_operator(argmax)


@tvmops.operator(q="n d", k="n d", v="n d")
def causal_attention(q, k, v):
    n, d = q.shape
    dots = te.compute((n, n), lambda i, j: over(te.sum, d, lambda a: q[i, a] * k[j, a]))
    s = te.compute((n, n), lambda i, j: te.if_then_else(j <= i, dots[i, j] / te.sqrt(d), -math.inf))
    top = of_rows(te.max, s)
    e = te.compute((n, n), lambda i, j: te.exp(s[i, j] - top[i]))
    total = of_rows(te.sum, e)
    mixed = te.compute(v.shape, lambda i, c: over(te.sum, n, lambda j: e[i, j] * v[j, c]))
    return te.compute(v.shape, lambda i, c: mixed[i, c] / total[i])


@pytest.mark.thorough
def test_causal_attention_passes_and_small_faults_in_it_do_not():
    tvmops.check_operator(causal_attention)
    (case,) = (case for case in cases(causal_attention) if case.inputs["q"].shape == (37, 10))
    for exact in case.results:
        assert share_of_limit(exact.value * 1.001, exact.value, exact.limit) > 1
    exact = case.gradients["q"]  # The first query has one key, so its gradient is 0.
    assert abs(exact.value[0]).max() < 1e-14 and exact.limit[0].max() < 1e-3


@tvmops.operator(x="rows cols", angle="half")
def rotated(x, angle):
    half = angle.shape[0]

    def element(r, c):
        return te.if_then_else(
            c < half, x[r, c + half] * angle[c], x[r, c - half] * angle[c - half]
        )

    return te.compute(x.shape, element)


@tvmops.operator(x="rows cols")
def group_sums(x, *, width=48):
    shape = x.shape[0], (x.shape[1] + width - 1) // width
    return te.compute(shape, lambda r, g: over(te.sum, width, lambda k: x[r, g * width + k]))


@tvmops.operator(x="n")
def windows(x):
    return te.compute((x.shape[0] - 499,), lambda i: over(te.sum, 500, lambda k: x[i + k]))


@pytest.mark.parametrize("operator", [rotated, group_sums, windows], ids=lambda op: op.__name__)
def test_valid_sizes_are_found(operator):
    found = {case.inputs["x"].shape for case in cases(operator)}
    assert len(found) >= 6 and max(shape[-1] for shape in found) > 1000


def test_an_operator_with_few_valid_sizes_says_so():
    @tvmops.operator(x="n")
    def short(x):
        table = te.compute((9,), lambda i: 1.0 * i, "table")
        return te.compute(x.shape, lambda i: x[i] * table[i])

    covered = tvmops.check_operator(short)
    assert f"at {len(covered.shapes)} shapes" in str(covered)
    assert max(shape["x"] for shape in covered.shapes) <= (9,)


def test_an_operator_with_no_valid_size_gives_the_reason():
    @tvmops.operator(x="n")
    def never(x):
        return te.compute(x.shape, lambda i: x[i + 1])

    with pytest.raises(tvmops.InvalidArgumentError, match=r"reads outside x\. .*shapes="):
        tvmops.check_operator(never)


def test_shapes_and_options():
    asked = [(3, 10), {"rows": 2, "cols": 14, "half": 7}, {"x": (1, 4), "angle": (2,)}]
    covered = tvmops.check_operator(rotated, shapes=asked)
    assert [(s["x"], s["angle"]) for s in covered.shapes] == [
        ((3, 10), (5,)),
        ((2, 14), (7,)),
        ((1, 4), (2,)),
    ]
    assert tvmops.check_operator(group_sums, shapes=[(2, 10)], options={"width": 5}).calls == 1
    covered = tvmops.check_operator(tvmops.softmax, shapes=[(2, 3, 4)], options={"axis": 1})
    assert covered.shapes == ({"x": (2, 3, 4)},)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"shapes": [(2, 10)]}, r"shape \(2, 10\), it reads outside x"),
        ({"shapes": (2, 48)}, "holds 2, but x cannot be 2"),
        ({"shapes": []}, "must be a list of shapes"),
        ({"shapes": [(2, -1)]}, "a size is a whole number"),
        ({"shapes": [(48,)]}, "needs 2 axes"),
        ({"shapes": [{"rows": 2}]}, "it lacks cols"),
        ({"shapes": [{"x": (2, 48), "rows": 3}]}, "gives rows two sizes"),
        ({"shapes": [{"y": 1}]}, "keys from x, rows, cols"),
        ({"shapes": [(2**20, 48 << 20)]}, "a check takes at most"),
        ({"options": {"wide": 2}}, "wide"),
        ({"options": 3}, "must be a dict"),
    ],
)
def test_wrong_shapes_and_options(arguments, words):
    with pytest.raises(tvmops.Error, match=words):
        tvmops.check_operator(group_sums, **arguments)


def test_the_command_takes_shapes_and_counts_them(command):
    status, output, _ = command("check", "scale", "--shape", "3x5", "--shape", "x=7", "--json")
    report = json.loads(output)
    assert status == 0 and report["checks"][0]["shapes"] == [{"x": [3, 5]}, {"x": [7]}]
    assert "--shape 3x5" in report["command"]
