"""A linear layer with a bias and GELU. The three derived gradients are tiled products too.

tvmops check examples/linear_gelu.py:linear_gelu
tvmops bench examples/linear_gelu.py:linear_gelu --shape rows=2048,inputs=768,outputs=3072
"""

import tvmops
from tvmops import te


@tvmops.operator(x="*rows inputs", weight="outputs inputs", bias="outputs")
def linear_gelu(x, weight, bias):
    shape, k = (x.shape[0], weight.shape[0]), te.reduce_axis((0, x.shape[1]))
    product = te.compute(shape, lambda r, o: te.sum(x[r, k] * weight[o, k], k), "product")

    def activated(r, o):
        z = product[r, o] + bias[o]
        return 0.5 * z * (1 + te.erf(z * 0.5**0.5))

    return te.compute(shape, activated)


@linear_gelu.peer("torch")
def in_torch(torch, x, weight, bias):
    return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias))
