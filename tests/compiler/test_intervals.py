"""What interval arithmetic says of a tile, against every point of it."""

import itertools
import random

import pytest

from tvmops.ir.graph import apply, argument, axes_of, const, maximum, minimum, select, substitute
from tvmops.ir.intervals import outcomes
from tvmops.ir.program import formula
from tvmops.runtime.formulas import evaluate

ROW, KEY = axes_of([argument("#n"), argument("#m")])


def decided(test):
    return bool(evaluate(formula(test), {}))


def on_tile(test, top, left, side):
    corners = {ROW: top, KEY: left}
    ranges = {axis: (const(at), const(at + side - 1)) for axis, at in corners.items()}
    return tuple(map(decided, outcomes(test, ranges)))


def random_index(rng, depth):
    if not depth:
        return rng.choice([ROW, KEY, const(rng.randint(-9, 9))])
    a, b = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    by = const(rng.choice([-3, 0, 2, 5]))
    made = a + b, a - b, a * b, minimum(a, b), maximum(a, b), select(a < b, b, -a)
    return rng.choice([*made, apply("floordiv", a, by), apply("floormod", a, by)])


@pytest.mark.parametrize("seed", range(4))
def test_no_answer_is_wrong(seed):
    rng = random.Random(seed)
    for _ in range(60):
        a, b = (
            apply(rng.choice(["lt", "le", "eq", "ne"]), random_index(rng, 2), random_index(rng, 1))
            for _ in "ab"
        )
        test, top, left = rng.choice([a, ~a, a & b, a | ~b]), rng.randrange(9), rng.randrange(9)
        points = itertools.product(range(top, top + 3), range(left, left + 3))
        found = [decided(substitute(test, {ROW: const(i), KEY: const(j)})) for i, j in points]
        always, ever = on_tile(test, top, left, 3)
        assert always <= all(found) and any(found) <= ever


def test_the_usual_masks_are_decided():
    window = (KEY <= ROW) & (ROW - KEY < 256)
    blocks = apply("floordiv", ROW, 128).equals(apply("floordiv", KEY, 128))
    tiles = (320, 384), (320, 320), (320, 256), (320, 0)
    empty, partial, whole = (False, False), (False, True), (True, True)
    assert [on_tile(window, *at, 64) for at in tiles] == [empty, partial, whole, empty]
    assert [on_tile(blocks, *at, 64) for at in tiles] == [empty, whole, whole, empty]


def test_a_hash_that_may_wrap_is_not_decided():
    assert on_tile(ROW * 2**61 + KEY > 0, 1, 1, 8) == (False, True)
