"""Products, convolutions and transposes, each with its PyTorch twin."""

import tvmops
from tvmops import te


@tvmops.operator(a="m k", b="k n")
def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


matmul.peer("torch")(lambda torch, a, b: a @ b)


@tvmops.operator(a="m k", x="k")
def matvec(a, x):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(a.shape[:1], lambda i: te.sum(a[i, k] * x[k], k))


matvec.peer("torch")(lambda torch, a, x: a @ x)


@tvmops.operator(a="n n", b="n n")
def triangular_matmul(a, b):
    """The product of the two lower triangles."""
    k = te.reduce_axis((0, a.shape[1]))

    def lower(x, i, j):
        return te.if_then_else(j <= i, x[i, j], 0)

    return te.compute(a.shape, lambda i, j: te.sum(lower(a, i, k) * lower(b, k, j), k))


triangular_matmul.peer("torch")(lambda torch, a, b: a.tril() @ b.tril())


@tvmops.operator(x="batch channels time", weight="filters channels taps")
def conv1d(x, weight):
    (batch, channels, time), (filters, _, taps) = x.shape, weight.shape
    c, r = te.reduce_axis((0, channels)), te.reduce_axis((0, taps))
    shape = batch, filters, time - taps + 1
    return te.compute(shape, lambda n, f, t: te.sum(x[n, c, t + r] * weight[f, c, r], [c, r]))


conv1d.peer("torch")(lambda torch, x, weight: torch.conv1d(x, weight))


@tvmops.operator(x="batch channels height width", weight="channels 3 3")
def depthwise_conv2d(x, weight):
    r, s = te.reduce_axis((0, 3)), te.reduce_axis((0, 3))
    shape = *x.shape[:2], x.shape[2] - 2, x.shape[3] - 2
    return te.compute(
        shape, lambda n, c, i, j: te.sum(x[n, c, i + r, j + s] * weight[c, r, s], [r, s])
    )


depthwise_conv2d.peer("torch")(
    lambda torch, x, weight: torch.conv2d(x, weight[:, None], groups=len(weight))
)


@tvmops.operator(x="n n")
def symmetrise(x):
    return te.compute(x.shape, lambda i, j: 0.5 * (x[i, j] + x[j, i]))


symmetrise.peer("torch")(lambda torch, x: 0.5 * (x + x.T))
