"""The table of operations, the verifier, and the algebra of indices."""

import itertools
import operator
import random

import numpy as np
import pytest

from tvmops.check import estimates
from tvmops.ir.function import Function, Stage, new_stage
from tvmops.ir.graph import (
    Buffer,
    apply,
    argument,
    axes_of,
    const,
    intern,
    load,
    maximum,
    minimum,
    reduce,
    select,
    substitute,
)
from tvmops.ir.indexing import canonical, digits
from tvmops.ir.operations import MATH, OPERATIONS
from tvmops.ir.program import formula
from tvmops.ir.ranges import impossible
from tvmops.ir.verifier import verify
from tvmops.passes import pipeline
from tvmops.runtime.formulas import evaluate
from tvmops.schedules.cpu.ramps import Ramps
from tvmops.transforms.derivatives import DERIVATIVES

M, N = SHAPE = argument("#m"), argument("#n")
R, C = AXES = axes_of(SHAPE)
x = load(Buffer("x", "float32", SHAPE), AXES)


def result(value, axes=AXES):
    return Stage(Buffer("y", "float32", tuple(axis.extent for axis in axes)), axes, value)


def test_each_function_in_the_table_has_a_derivative_and_a_meaning_in_numpy():
    assert set(MATH) - set(DERIVATIVES) == {"nextafter"}
    assert set(DERIVATIVES) <= set(OPERATIONS)
    half = estimates.given(np.array([0.5]), "float32")
    for name in MATH:
        count = OPERATIONS[name].operands
        with np.errstate(invalid="ignore"):
            assert estimates.applied(apply(name, *[x] * count), [half] * count).value.shape == (1,)


LATER = new_stage(AXES, x)
BROKEN = {
    "not an operation": [result(intern("gamma", "float32", (x,)))],
    "float32 add of": [result(intern("add", "float32", (x, R)))],
    "float32 exp of": [result(intern("exp", "float32", (x, x)))],
    "float32 load of": [result(load(x.data, (R,)))],
    "not its own": [result(x, (R,))],
    "distinct axes": [result(reduce("sum", x, C))],
    "inside an expression": [result(reduce("sum", x, C) + 1, (R,))],
    "does not come before": [result(LATER.element), LATER],
    "defined twice": [LATER, LATER],
    "buffer's shape": [Stage(x.data, (C, R), x)],
}


@pytest.mark.parametrize("problem", BROKEN)
def test_the_verifier_refuses(problem):
    with pytest.raises(AssertionError, match=f"After a pass, .*{problem}"):
        verify(Function(tuple(BROKEN[problem])), "a pass")


def test_each_pass_is_verified(monkeypatch):
    function, goal = Function((result(x * 2),)), pipeline.Goal("float32")
    assert [name for name, _ in pipeline.run(function, goal)] == list(pipeline.PASSES)
    for name in pipeline.PASSES:
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match=f"After {name},"):
            patch.setitem(pipeline.PASSES, name, lambda *_: Function((result(x, (R,)),)))
            list(pipeline.run(function, goal))


def any_index(rng, depth):
    if not depth:
        return rng.choice([R, C, C, C, M, N, const(rng.randint(-3, 9))])
    a, b = any_index(rng, depth - 1), any_index(rng, rng.randrange(depth))
    fixed = rng.choice([M, N, N - 2, const(rng.randint(1, 9))])
    kind = rng.choice(["add", "add", "sub", "mul", "min", "max", "floordiv", "floormod", "select"])
    if kind == "select":
        return select(a < b, a + 1, b)
    return apply(kind, a, fixed if kind in ("mul", "floordiv", "floormod") else b)


def points(most_rows=3, most_columns=6):
    for m, n in itertools.product(range(1, most_rows + 1), range(1, most_columns + 1)):
        for r, c in itertools.product(range(m), range(n)):
            yield {"#m": m, "#n": n, "r": r, "c": c}


def as_function(node):
    written = formula(substitute(node, {R: argument("r"), C: argument("c")}))
    return lambda point: evaluate(written, point)


def test_a_canonical_index_has_the_same_value():
    rng = random.Random(0)
    for _ in range(200):
        index = any_index(rng, 3)
        before, after = as_function(index), as_function(canonical(index))
        assert all(before(point) == after(point) for point in points(2, 5))


def test_indices_that_differ_by_algebra_are_one():
    assert canonical((C + 1) - 1) is C
    assert canonical((R + 1) * N + C) is canonical(C + N + N * R)
    assert canonical(apply("floordiv", R * N + C, N)) is R
    assert canonical(apply("floormod", R * N + C, N)) is C
    assert digits(canonical(R * N + C), M * N) == (R, C)
    assert digits(canonical(R * N + C + 1), M * N) is None


def test_what_is_proved_impossible_never_happens():
    rng, proved = random.Random(1), 0
    for _ in range(400):
        compare = (rng.choice([operator.lt, operator.le, lambda a, b: a.equals(b)]) for _ in "abc")
        a, b, c = (test(any_index(rng, 2), any_index(rng, 1)) for test in compare)
        if impossible(test := rng.choice([a & b, a & ~b, (a | b) & c, ~(a & b) & c])):
            proved += 1
            assert not any(map(as_function(test), points()))
    assert proved > 40


@pytest.mark.parametrize(
    ("guard", "index"),
    [
        (C > 0, C - 1),
        (~C.equals(N - 1), C + 1),
        (apply("floordiv", N, 2) > C, C + apply("floordiv", N, 2)),
        (C >= 0, minimum(maximum(C + 3, 0), N - 1)),
        (C >= 0, apply("floormod", C + M, N)),
        (C >= 0, N - 1 - C),
    ],
)
def test_a_guarded_index_needs_no_check(guard, index):
    assert impossible(guard & ~((index >= 0) & (index < N)))
    assert not impossible(guard & ~((index + 2 >= 0) & (index + 2 < N)))


def test_a_ramp_gives_each_lane_where_it_holds():
    rng, held, lanes = random.Random(2), 0, 4
    for _ in range(300):
        index = any_index(rng, 3)
        if C not in index.axes or not (ramp := Ramps(C, argument("c"), lanes).of(index)):
            continue
        exact, first, slope, holds = map(as_function, (index, ramp.first, ramp.slope, ramp.holds))
        for point in ({"#m": 5, "#n": 13, "r": 2, "c": c} for c in range(10)):
            if holds(point):
                held += 1
                found = [first(point) + lane * slope(point) for lane in range(lanes)]
                assert found == [exact(point | {"c": point["c"] + lane}) for lane in range(lanes)]
    assert held > 500
