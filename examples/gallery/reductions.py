"""Reductions along an axis, and pools, each with its PyTorch twin."""

import tvmops
from tvmops import te

IMAGES = "batch channels height width"


def over_middle(reducer, x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0], x.shape[2]), lambda b, c: reducer(x[b, k, c], k))


def over_rows(reducer, x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda r: reducer(x[r, k], k))


@tvmops.operator(x="batch middle cols")
def middle_sum(x):
    return over_middle(te.sum, x)


middle_sum.peer("torch")(lambda torch, x: x.sum(1))


@tvmops.operator(x="batch middle cols")
def middle_max(x):
    return over_middle(te.max, x)


middle_max.peer("torch")(lambda torch, x: x.amax(1))


@tvmops.operator(x="*rows cols")
def argmax(x):
    return over_rows(te.argmax, x)


argmax.peer("torch")(lambda torch, x: x.argmax(-1))


@tvmops.operator(x="*rows cols")
def compound_growth(x):
    return over_rows(lambda rate, k: te.prod(1 + rate / 64, k), x)


compound_growth.peer("torch")(lambda torch, x: (1 + x / 64).prod(-1))


@tvmops.operator(x=IMAGES)
def max_pool2d(x, *, size: int = 3, stride: int = 2):
    r, s = te.reduce_axis((0, size)), te.reduce_axis((0, size))
    shape = *x.shape[:2], *((side - size) // stride + 1 for side in x.shape[2:])
    return te.compute(
        shape, lambda n, c, i, j: te.max(x[n, c, i * stride + r, j * stride + s], [r, s])
    )


max_pool2d.peer("torch")(lambda torch, x, size, stride: torch.max_pool2d(x, size, stride))


@tvmops.operator(x=IMAGES)
def avg_pool2d(x, *, size: int = 2):
    r, s = te.reduce_axis((0, size)), te.reduce_axis((0, size))

    def mean(n, c, i, j):
        return te.sum(x[n, c, i * size + r, j * size + s] * (1.0 / (size * size)), [r, s])

    return te.compute((*x.shape[:2], x.shape[2] // size, x.shape[3] // size), mean)


avg_pool2d.peer("torch")(lambda torch, x, size: torch.nn.functional.avg_pool2d(x, size))


@tvmops.operator(x=IMAGES)
def adaptive_avg_pool2d(x, *, side: int = 7):
    def window(at, size):
        return at * size // side, ((at + 1) * size + side - 1) // side

    def mean(n, c, i, j):
        (top, bottom), (left, right) = window(i, x.shape[2]), window(j, x.shape[3])
        r, s = te.reduce_axis((top, bottom)), te.reduce_axis((left, right))
        return te.sum(x[n, c, r, s] / ((bottom - top) * (right - left)), [r, s])

    return te.compute((*x.shape[:2], side, side), mean)


adaptive_avg_pool2d.peer("torch")(
    lambda torch, x, side: torch.nn.functional.adaptive_avg_pool2d(x, side)
)
