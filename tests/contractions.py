"""Products and convolutions as users declare them, and arrays that end at a guard page."""

import ctypes
import inspect
import mmap

import numpy as np

import tvmops
from tvmops import te


def einsum(equation):
    """Return the operator of an equation such as "ik,kj->ij"."""
    given, result = equation.split("->")
    operands = dict(zip("xyz", given.split(","), strict=False))

    def body(*tensors, **named):
        tensors = [*tensors, *named.values()]
        pairs = list(zip(operands.values(), tensors, strict=True))
        sizes = {a: size for axes, x in pairs for a, size in zip(axes, x.shape, strict=True)}
        summed = {a: te.reduce_axis((0, size)) for a, size in sizes.items() if a not in result}

        def element(*point):
            at = summed | dict(zip(result, point, strict=True))
            first, *others = (x[tuple(at[a] for a in axes)] for axes, x in pairs)
            for other in others:
                first = first * other
            return te.sum(first, list(summed.values()))

        return te.compute([sizes[a] for a in result], element)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    body.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in operands])
    return tvmops.operator(**{name: " ".join(axes) for name, axes in operands.items()})(body)


def convolution(x, weight, stride, padding, dilation):
    """In any number of dimensions, with the test of padding around the whole term."""
    sizes, taps = list(x.shape)[2:], list(weight.shape)[2:]
    c, *window = (te.reduce_axis((0, size)) for size in (x.shape[1], *taps))

    def element(n, f, *point):
        at = [i * stride + r * dilation - padding for i, r in zip(point, window, strict=True)]
        inside = te.all(*(te.all(i >= 0, i < size) for i, size in zip(at, sizes, strict=True)))
        term = x[(n, c, *at)] * weight[(f, c, *window)]
        return te.sum(te.if_then_else(inside, term, 0), [c, *window])

    reaches = zip(sizes, taps, strict=True)
    steps = [(size + 2 * padding - dilation * (r - 1) - 1) // stride + 1 for size, r in reaches]
    return te.compute((x.shape[0], weight.shape[0], *steps), element)


@tvmops.operator(x="n c w", weight="f c s")
def conv1d(x, weight, *, stride: int = 1, padding: int = 0, dilation: int = 1):
    return convolution(x, weight, stride, padding, dilation)


@tvmops.operator(x="n c d h w", weight="f c q r s")
def conv3d(x, weight, *, stride: tvmops.Static[int] = 1, padding: int = 0):
    return convolution(x, weight, stride, padding, 1)


@tvmops.operator(x="n c w", weight="c f s")
def conv_transpose1d(x, weight, *, stride: int = 1, padding: int = 0, dilation: int = 1):
    (batch, channels, width), (_, filters, taps) = x.shape, weight.shape
    c, r = te.reduce_axis((0, channels)), te.reduce_axis((0, taps))

    def element(n, f, i):
        w = i + padding - r * dilation
        exists = te.all(w % stride == 0, w // stride >= 0, w // stride < width)
        return te.sum(te.if_then_else(exists, x[n, c, w // stride], 0) * weight[c, f, r], [c, r])

    length = (width - 1) * stride - 2 * padding + dilation * (taps - 1) + 1
    return te.compute((batch, filters, length), element)


def guarded(array, at_end):
    """Return a copy that ends, or starts, beside a page that cannot be read."""
    page = mmap.PAGESIZE
    length = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in 0, page + length:
        start = ctypes.c_void_p(memory.ctypes.data + offset)
        assert not ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(page), 0)
    first = page + (length - array.nbytes if at_end else 0)
    copy = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
