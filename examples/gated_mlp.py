"""The feed-forward block of a Llama layer: down(silu(gate(x)) * up(x)).

tvmops check examples/gated_mlp.py:gated_mlp
tvmops bench examples/gated_mlp.py:gated_mlp --shape rows=1024,width=576,hidden=1536
"""

import tvmops
from tvmops import te


def linear(x, weight, name):
    shape, k = (x.shape[0], weight.shape[0]), te.reduce_axis((0, x.shape[1]))
    return te.compute(shape, lambda r, o: te.sum(x[r, k] * weight[o, k], k), name)


@tvmops.operator(x="*rows width", gate="hidden width", up="hidden width", down="width hidden")
def gated_mlp(x, gate, up, down):
    g, u = linear(x, gate, "g"), linear(x, up, "u")
    hidden = te.compute(g.shape, lambda r, h: g[r, h] * te.sigmoid(g[r, h]) * u[r, h], "hidden")
    return linear(hidden, down, "y")


@gated_mlp.peer("torch")
def in_torch(torch, x, gate, up, down):
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
