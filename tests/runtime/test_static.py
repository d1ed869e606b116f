"""Options that are Python values in the body, and `te.require`."""

import numpy as np
import pytest
from typed_operators import pooled, spelled, spelling

import tvmops
from tvmops import InvalidArgumentError, Static, te

ZERO = np.zeros(1)


def test_values_that_are_equal_as_numbers_stay_apart():
    values = [(1,), (1.0,), (True,), (0.0,), (-0.0,), ("a", None, (2,))]
    for value in values * 2:
        assert spelled(ZERO, any=value) == spelling(None, value)
    assert spelled(ZERO, k=np.int8(3), any=[np.float32(1), [2]]) == spelling(3, (1.0, (2,)))


def test_a_pullback_keeps_the_list_that_it_was_given():
    x, taps = np.ones((4, 7), np.float16), [1.0, 2.0]
    _, pullback = pooled.vjp(x, taps=taps)
    taps[0] = 5.0
    assert pullback(1.0)[0, 0] == 1


def test_annotations():
    @tvmops.operator(x="n")
    def op(x, *, a: Static[float] = 1, b: Static[tuple[int, int] | None] = None, c: Static = 2):
        assert repr((a, b, c)) == "(1.0, (3, 4), 2)"
        return te.compute(x.shape, lambda i: x[i])

    op(ZERO, b=[3, 4])
    for wrong in (3,), (3, 4.0), (3, True), 3:
        with pytest.raises(InvalidArgumentError, match=r"op: b is .* the form \(int, int\)"):
            op(ZERO, b=wrong)

    def plain(x, *, taps=(1, 2)): ...

    with pytest.raises(InvalidArgumentError, match=r"tvmops\.Static\[tuple\]"):
        tvmops.operator(x="n")(plain)


def test_wrong_values():
    (endless := []).append(endless)
    for wrong in {"k": 1.0}, {"k": True}, {"any": ({},)}, {"any": (np.nan,)}, {"any": endless}:
        with pytest.raises(InvalidArgumentError, match=r"^spelled: \w+ is .*, but must be"):
            spelled(ZERO, **wrong)


@pytest.mark.parametrize("width", [4, -4])
def test_a_failed_requirement_gives_the_values_that_it_uses(on_target, width):
    message = f"^pooled: width must divide the columns. The call has cols = 14 and width = {width}"
    with pytest.raises(InvalidArgumentError, match=message):
        on_target(pooled)(np.ones((4, 14)), width=width)
    assert on_target(pooled)(np.ones((4, 14))).tolist() == [[3, 3]] * 4


def test_a_requirement_of_floats():
    @tvmops.operator(x="n")
    def op(x, *, p=0.5):
        te.require(te.all(p * 2 < 1.6, p > 0), "p must be from 0 to 0.8")
        return te.compute(x.shape, lambda i: x[i] + p)

    assert op(ZERO, p=0.75) == 0.75
    with pytest.raises(InvalidArgumentError, match=r"p = 0\.9"):
        op(ZERO, p=0.9)
