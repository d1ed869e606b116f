"""Activations, norms and losses, each with its PyTorch twin."""

import tvmops
from tvmops import te

IMAGES = "batch channels height width"


@tvmops.operator(x="*all")
def mish(x):
    return te.compute(x.shape, lambda i: x[i] * te.tanh(te.log(1 + te.exp(x[i]))))


mish.peer("torch")(lambda torch, x: torch.nn.functional.mish(x))


@tvmops.operator(x="batch channels time")
def channel_softmax(x):
    return tvmops.softmax(x, axis=1)


channel_softmax.peer("torch")(lambda torch, x: x.softmax(1))


@tvmops.operator(x=IMAGES, gain="channels", bias="channels")
def batch_norm(x, gain, bias):
    batch, _, height, width = x.shape

    def mean(term):
        n, i, j = (te.reduce_axis((0, size)) for size in (batch, height, width))
        total = te.compute(gain.shape, lambda c: te.sum(term(n, c, i, j), [n, i, j]))
        return te.compute(gain.shape, lambda c: total[c] / (batch * height * width))

    centre = mean(x)
    gap = te.compute(x.shape, lambda n, c, i, j: x[n, c, i, j] - centre[c])
    spread = mean(lambda *at: gap(*at) * gap(*at))
    scale = te.compute(gain.shape, lambda c: gain[c] * te.rsqrt(spread[c] + 1e-5))
    return te.compute(x.shape, lambda n, c, i, j: gap[n, c, i, j] * scale[c] + bias[c])


batch_norm.peer("torch")(
    lambda torch, x, gain, bias: torch.nn.functional.batch_norm(
        x, None, None, gain, bias, training=True
    )
)


@tvmops.operator(x=IMAGES)
def instance_norm(x):
    def mean(term):
        i, j = (te.reduce_axis((0, size)) for size in x.shape[2:])
        total = te.compute(x.shape[:2], lambda n, c: te.sum(term(n, c, i, j), [i, j]))
        return te.compute(total.shape, lambda n, c: total[n, c] / (x.shape[2] * x.shape[3]))

    centre = mean(x)
    gap = te.compute(x.shape, lambda n, c, i, j: x[n, c, i, j] - centre[n, c])
    spread = mean(lambda *at: gap(*at) * gap(*at))
    return te.compute(x.shape, lambda n, c, i, j: gap[n, c, i, j] * te.rsqrt(spread[n, c] + 1e-5))


instance_norm.peer("torch")(lambda torch, x: torch.nn.functional.instance_norm(x))


@tvmops.operator(x="*all")
def frobenius_norm(x):
    k = te.reduce_axis((0, x.shape[0]))
    squares = te.compute((), lambda: te.sum(x[k] * x[k], k))
    return te.compute(x.shape, lambda i: x[i] * te.rsqrt(squares()))


frobenius_norm.peer("torch")(lambda torch, x: x / torch.linalg.vector_norm(x))


@tvmops.operator(x="*rows cols", skip="*rows cols", gain="cols", seed="int")
def dropout_add_norm(x, skip, gain, seed, *, p=0.1):
    """The backward pass draws the same numbers again, so no mask is kept."""

    def added(r, c):
        return skip[r, c] + te.if_then_else(te.uniform(seed(), r, c) < p, 0, x[r, c] / (1 - p))

    total, k = te.compute(x.shape, added), te.reduce_axis((0, x.shape[1]))
    squares = te.compute(x.shape[:1], lambda r: te.sum(total[r, k] * total[r, k], k))
    scale = te.compute(x.shape[:1], lambda r: te.rsqrt(squares[r] / x.shape[1] + 1e-6))
    return te.compute(x.shape, lambda r, c: total[r, c] * scale[r] * gain[c])


@dropout_add_norm.peer("torch")
def _(torch, x, skip, gain, seed, *, p):
    """It draws other numbers, so the two agree only where `p` is 0."""
    return torch.rms_norm(skip + torch.dropout(x, p, True), gain.shape, gain, 1e-6)


@tvmops.operator(x="*all", target="*all")
def huber_loss(x, target):
    def loss(i):
        gap = te.abs(x[i] - target[i])
        return te.if_then_else(gap < 1, 0.5 * gap * gap, gap - 0.5) / x.shape[0]

    k = te.reduce_axis((0, x.shape[0]))
    return te.compute((), lambda: te.sum(loss(k), k))


huber_loss.peer("torch")(lambda torch, x, target: torch.nn.functional.huber_loss(x, target))


@tvmops.operator(anchor="rows cols", near="rows cols", far="rows cols")
def triplet_loss(anchor, near, far):
    def squares(other):
        k = te.reduce_axis((0, anchor.shape[1]))
        return te.compute(
            anchor.shape[:1], lambda r: te.sum(te.power(anchor[r, k] - other[r, k], 2), k)
        )

    a, b = squares(near), squares(far)
    return te.compute(a.shape, lambda r: te.max(te.sqrt(a[r]) - te.sqrt(b[r]) + 1, 0))


triplet_loss.peer("torch")(
    lambda torch, anchor, near, far: torch.nn.functional.triplet_margin_loss(
        anchor, near, far, eps=0, reduction="none"
    )
)
