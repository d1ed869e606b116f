"""A product with int8 weights and a scale for each output. No float copy of the weights is made.

tvmops check examples/int8_linear.py:int8_linear
tvmops bench examples/int8_linear.py:int8_linear --shape rows=8,inputs=4096,outputs=4096 \\
    --with weight:int8
"""

import tvmops
from tvmops import te


@tvmops.operator(x="*rows inputs", weight="int outputs inputs", scale="outputs")
def int8_linear(x, weight, scale):
    shape, k = (x.shape[0], weight.shape[0]), te.reduce_axis((0, x.shape[1]))
    product = te.compute(shape, lambda r, o: te.sum(x[r, k] * weight[o, k], k), "product")
    return te.compute(shape, lambda r, o: product[r, o] * scale[o])


@int8_linear.peer("torch")
def in_torch(torch, x, weight, scale):
    return (x @ weight.to(x.dtype).T) * scale
