"""Running reductions and recurrences, each with its PyTorch twin."""

import tvmops
from tvmops import te


def running(reducer, x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape, lambda r, t: reducer(x[r, k], k, where=k <= t))


@tvmops.operator(x="*rows time")
def cumsum(x):
    return running(te.sum, x)


cumsum.peer("torch")(lambda torch, x: x.cumsum(-1))


@tvmops.operator(x="*rows time")
def cumprod(x):
    return running(lambda rate, k, where: te.prod(1 + rate / 64, k, where), x)


cumprod.peer("torch")(lambda torch, x: (1 + x / 64).cumprod(-1))


@tvmops.operator(x="*rows time")
def logcumsumexp(x):
    return running(te.logsumexp, x)


logcumsumexp.peer("torch")(lambda torch, x: x.logcumsumexp(-1))


@tvmops.operator(x="batch time cols", keep="bool batch time")
def masked_suffix_sum(x, keep):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(
        x.shape, lambda b, t, c: te.sum(x[b, k, c], k, where=te.all(k > t, keep[b, k]))
    )


@masked_suffix_sum.peer("torch")
def _(torch, x, keep):
    kept = x * keep[..., None]
    return kept.flip(1).cumsum(1).flip(1) - kept


@tvmops.operator(gate="batch time cols", x="batch time cols")
def gated_recurrence(gate, x):
    def step(h, b, t, c):
        share = te.sigmoid(gate[b, t, c])
        return share * h + (1 - share) * x[b, t, c]

    return te.recurrence(x.shape, step, init=0, axis=1)


@gated_recurrence.peer("torch")
def _(torch, gate, x):
    share, states = gate.sigmoid(), [0]
    for old, new in zip(share.unbind(1), ((1 - share) * x).unbind(1), strict=True):
        states.append(old * states[-1] + new)
    return torch.stack(states[1:], 1)


@gated_recurrence.peer("jax")
def _(jax, gate, x):
    def step(h, given):
        share = jax.nn.sigmoid(given[0])
        return (share * h + (1 - share) * given[1],) * 2

    return jax.lax.scan(step, x[:, 0] * 0, (gate.swapaxes(0, 1), x.swapaxes(0, 1)))[1].swapaxes(
        0, 1
    )


@tvmops.operator(
    x="batch time cols",
    delta="batch time cols",
    a="states cols",
    b="batch time states",
    c="batch time states",
)
def selective_scan(x, delta, a, b, c):
    """Mamba's. `delta` and `a` are logarithms, so that every state decays."""
    (batch, time, cols), states = x.shape, a.shape[0]

    def step(h, n, t, s, d):
        length = te.exp(delta[n, t, d])
        return te.exp(-length * te.exp(a[s, d])) * h + length * x[n, t, d] * b[n, t, s]

    h, k = (
        te.recurrence((batch, time, states, cols), step, init=0, axis=1),
        te.reduce_axis((0, states)),
    )
    return te.compute(x.shape, lambda n, t, d: te.sum(h[n, t, k, d] * c[n, t, k], k))


@selective_scan.peer("torch")
def _(torch, x, delta, a, b, c):
    length, rate, h, results = delta.exp(), -a.exp(), 0, []
    for dt, new, into, out in zip(*(y.unbind(1) for y in (length, length * x, b, c)), strict=True):
        h = (dt[:, None] * rate).exp() * h + into[..., None] * new[:, None]
        results.append((h * out[..., None]).sum(1))
    return torch.stack(results, 1)


@tvmops.operator(rewards="time envs", values="time envs", last="envs", done="bool time envs")
def advantages(rewards, values, last, done, *, gamma=0.99, trace=0.95):
    """Generalised advantage estimation. `last` is the value after the last step."""

    def step(later, t, e):
        following = te.if_then_else(t + 1 < values.shape[0], values[t + 1, e], last[e])
        return (
            rewards[t, e]
            - values[t, e]
            + te.if_then_else(done[t, e], 0, gamma * (following + trace * later))
        )

    return te.recurrence(rewards.shape, step, init=0, axis=0, reverse=True)


@advantages.peer("torch")
def _(torch, rewards, values, last, done, *, gamma, trace):
    going, found = gamma * (~done).to(values.dtype), [0]
    errors = rewards - values + going * torch.cat([values[1:], last[None]])
    for error, decay in zip(errors.unbind()[::-1], (going * trace).unbind()[::-1], strict=True):
        found.append(error + decay * found[-1])
    return torch.stack(found[:0:-1])
