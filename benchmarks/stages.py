"""Declarations of several stages or results, with the speed that each should show.

`make bench` times them all. For one:

    tvmops bench benchmarks/stages.py:group_norm
"""

import tvmops
from tvmops import Static, te
from tvmops.frontend.declaration import part
from tvmops.frontend.workload import Workload


def timed(*workloads):
    def attach(operator):
        part(operator, "workloads")(lambda: list(workloads))
        return operator

    return attach


@timed(Workload((8192, 4096), 1.5))
@tvmops.operator(x="*rows cols", skip="*rows cols", gain="cols")
def add_norm(x, skip, gain, *, eps=1e-6):
    total = te.compute(x.shape, lambda r, c: x[r, c] + skip[r, c], "total")
    k = te.reduce_axis((0, x.shape[1]))
    squares = te.compute(x.shape[:1], lambda r: te.sum(total[r, k] * total[r, k], k), "squares")
    scale = te.compute(x.shape[:1], lambda r: te.rsqrt(squares[r] / x.shape[1] + eps), "scale")
    return te.compute(x.shape, lambda r, c: total[r, c] * scale[r] * gain[c], "y"), total


@add_norm.peer("torch")
def _(torch, x, skip, gain, *, eps):
    total = x + skip
    return torch.nn.functional.rms_norm(total, gain.shape, gain, eps), total


@timed(Workload((2048, 8192), 1.1))
@tvmops.operator(x="*rows cols")
def swiglu(x):
    te.require(x.shape[1] % 2 == 0, "the gate and the value need as many columns each")
    half = x.shape[1] // 2
    return te.compute(
        (x.shape[0], half), lambda r, c: x[r, c] * te.sigmoid(x[r, c]) * x[r, c + half]
    )


@swiglu.peer("torch")
def _(torch, x):
    gate, value = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * value


@timed(
    Workload((8, 16, 1024, 128), 1.1, others={"half": (64,)}, wrt=("x",)),
    Workload((8, 16, 1024, 128), 1.1, others={"half": (64,)}),
)
@tvmops.operator(x="*batch time width", cos="time half", sin="time half")
def rope(x, cos, sin):
    half = cos.shape[1]
    te.require(x.shape[2] == 2 * half, "a table needs a column for each pair")

    def rotated(b, t, c):
        first = x[b, t, c] * cos[t, c] - x[b, t, c + half] * sin[t, c]
        second = x[b, t, c] * cos[t, c - half] + x[b, t, c - half] * sin[t, c - half]
        return te.if_then_else(c < half, first, second)

    return te.compute(x.shape, rotated)


@rope.peer("torch")
def _(torch, x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def diffused(u):
    """One step of the heat equation along each row, with zeros beyond its ends."""

    def element(r, c):
        left = te.if_then_else(c > 0, u[r, c - 1], 0)
        right = te.if_then_else(c + 1 < u.shape[1], u[r, c + 1], 0)
        return 0.5 * u[r, c] + 0.25 * (left + right)

    return te.compute(u.shape, element, "u")


@timed(Workload((1024, 8192), 1.1))
@tvmops.operator(x="*rows cols")
def stencil(x, *, steps: Static[int] = 1):
    for _ in range(steps):
        x = diffused(x)
    return x


@stencil.peer("torch")
def _(torch, x, *, steps):
    for _ in range(steps):
        padded = torch.nn.functional.pad(x, (1, 1))
        x = 0.5 * x + 0.25 * (padded[..., :-2] + padded[..., 2:])
    return x


@timed(Workload((16, 256, 32, 32), 1.0))
@tvmops.operator(x="batch channels height length", gain="channels", bias="channels")
def group_norm(x, gain, bias, *, groups: int = 32, eps=1e-5):
    batch, channels, height, length = x.shape
    te.require(te.all(groups > 0, channels % groups == 0), "groups must divide the channels")
    width = channels // groups

    def mean(term, name):
        k, h, w = (te.reduce_axis((0, size)) for size in (width, height, length))
        total = te.compute(
            (batch, groups),
            lambda n, g: te.sum(term(n, g, x[n, g * width + k, h, w]), [k, h, w]),
            name,
        )
        return te.compute(total.shape, lambda n, g: total[n, g] / (width * height * length))

    centre = mean(lambda n, g, value: value, "total")
    spread = mean(lambda n, g, value: (value - centre[n, g]) * (value - centre[n, g]), "squares")

    def element(n, c, h, w):
        g = c // width
        return (x[n, c, h, w] - centre[n, g]) * te.rsqrt(spread[n, g] + eps) * gain[c] + bias[c]

    return te.compute(x.shape, element)


@group_norm.peer("torch")
def _(torch, x, gain, bias, *, groups, eps):
    return torch.nn.functional.group_norm(x, groups, gain, bias, eps)


@timed(Workload((2**24,), 1.0, gradient=False, out=("weights", "mean", "square")))
@tvmops.operator(weights="*all", gradient="*all", mean="*all", square="*all")
def adamw(weights, gradient, mean, square, *, step=10.0, rate=1e-3, decay=0.01, eps=1e-8):
    beta1, beta2 = 0.9, 0.999
    m = te.compute(mean.shape, lambda i: beta1 * mean[i] + (1 - beta1) * gradient[i])
    v = te.compute(
        mean.shape, lambda i: beta2 * square[i] + (1 - beta2) * gradient[i] * gradient[i]
    )
    size, scale = rate / (1 - te.power(beta1, step)), te.rsqrt(1 - te.power(beta2, step))

    def updated(i):
        return weights[i] * (1 - rate * decay) - size * m[i] / (te.sqrt(v[i]) * scale + eps)

    return te.compute(weights.shape, updated), m, v


@adamw.samples
def _(rng, sizes, dtype):
    return {"square": rng.random(sizes["all"]) + 0.01}


@adamw.peer("torch")
def _(torch, weights, gradient, mean, square, *, step, rate, decay, eps):
    """What torch.optim.AdamW(fused=True) calls. `torch.compile` cannot take that one."""
    if torch.compiler.is_compiling():
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient * gradient, 0.001)
        spread = square.sqrt() / (1 - 0.999**step) ** 0.5 + eps
        weights.mul_(1 - rate * decay).addcdiv_(mean, spread, value=-rate / (1 - 0.9**step))
        return weights, mean, square
    torch._fused_adamw_(
        *([array] for array in (weights, gradient, mean, square)),
        [],
        [torch.tensor(step)],
        lr=rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
    return weights, mean, square


@tvmops.operator(cost="m n")
def sinkhorn(cost, *, steps: Static[int] = 20):
    """The plan of transport between uniform masses."""
    m, n = cost.shape
    kernel = te.compute(cost.shape, lambda i, j: te.exp(-cost[i, j]), "kernel")

    def by_rows(v):
        j = te.reduce_axis((0, n))
        sums = te.compute((m,), lambda i: te.sum(kernel[i, j] * v[j], j), "rows")
        return te.compute((m,), lambda i: 1 / (sums[i] * m), "u")

    def by_columns(u):
        i = te.reduce_axis((0, m))
        sums = te.compute((n,), lambda j: te.sum(kernel[i, j] * u[i], i), "columns")
        return te.compute((n,), lambda j: 1 / (sums[j] * n), "v")

    v = te.compute((n,), lambda j: te.const(1.0))
    for _ in range(steps):
        u = by_rows(v)
        v = by_columns(u)
    return te.compute(cost.shape, lambda i, j: u[i] * kernel[i, j] * v[j])


@sinkhorn.peer("torch")
def _(torch, cost, *, steps):
    (m, n), kernel = cost.shape, torch.exp(-cost)
    v = cost.new_ones(n)
    for _ in range(steps):
        u = 1 / (kernel @ v * m)
        v = 1 / (u @ kernel * n)
    return u[:, None] * kernel * v


@tvmops.operator(x="rows cols", places="int n")
def picked_sums(x, places):
    k = te.reduce_axis((0, x.shape[1]))
    sums = te.compute(x.shape[:1], lambda r: te.sum(x[r, k] * x[r, k], k), "sums")
    return te.compute(places.shape, lambda i: sums[places[i]])


@picked_sums.peer("torch")
def _(torch, x, places):
    return (x * x).sum(1)[places]
