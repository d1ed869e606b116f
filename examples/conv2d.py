"""PyTorch's conv2d. A new stride, padding, dilation or count of groups compiles nothing.

tvmops check examples/conv2d.py:conv2d
tvmops bench examples/conv2d.py:conv2d \\
    --shape batch=8,channels=64,height=56,width=56,filters=64,share=64,high=3,wide=3
"""

import tvmops
from tvmops import te


@tvmops.operator(x="batch channels height width", weight="filters share high wide")
def conv2d(x, weight, *, stride: int = 1, padding: int = 1, dilation: int = 1, groups: int = 1):
    (batch, channels, height, width), (filters, share, high, wide) = x.shape, weight.shape
    te.require(te.all(stride > 0, dilation > 0), "stride and dilation must be positive")
    te.require(channels == groups * share, "each group needs a filter's channels")
    te.require(te.all(groups > 0, filters % groups == 0), "groups must divide the filters")
    c, r, s = (te.reduce_axis((0, size)) for size in (share, high, wide))

    def element(n, f, i, j):
        h, w = i * stride + r * dilation - padding, j * stride + s * dilation - padding
        inside = te.all(h >= 0, h < height, w >= 0, w < width)
        pixel = te.if_then_else(inside, x[n, f // (filters // groups) * share + c, h, w], 0)
        return te.sum(pixel * weight[f, c, r, s], [c, r, s])

    def steps(size, taps):
        return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1

    return te.compute((batch, filters, steps(height, high), steps(width, wide)), element)


@conv2d.peer("torch")
def in_torch(torch, x, weight, **options):
    return torch.nn.functional.conv2d(x, weight, **options)
