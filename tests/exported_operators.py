"""Declarations that reach the parts of an export which the built-ins do not."""

import tvmops
from tvmops import te

AWKWARD = 'n must be even: 100%s %n "q" \\ ??/ */ é\n#error'


@tvmops.operator(x="n 3", shift="n")
def awkward(x, shift=None, *, new: int = 1, result: float | None = None, flip: bool = False):
    """It ends */ #error here ??/"""
    te.require(x.shape[0] % 2 == 0, AWKWARD)
    te.require(new * new * 4 <= x.shape[0] * 100, "new is too large")

    def element(i, c):
        moved = x[i + new * new, c] + (0 if shift is None else shift[i])
        return moved * (1 if result is None else result) * (-1 if flip else 1)

    return te.compute((x.shape[0] - new * new, 3), element)


@tvmops.operator(x="n", ids="int m")
def next_to(x, ids):
    return te.compute(ids.shape, lambda i: x[ids[i] + 1])


@tvmops.operator(x="n", other="n")
def one_or_two(x, other=None):
    twice = te.compute(x.shape, lambda i: 2 * x[i])
    return twice if other is None else (twice, te.compute(x.shape, lambda i: x[i] * other[i]))


@tvmops.operator(x="n")
def last_error(x):
    return te.compute(x.shape, lambda i: x[i] + 1)
