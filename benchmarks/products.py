"""Products and convolutions, with the speed that each should show. `make bench` times them all.

tvmops bench benchmarks/products.py:product benchmarks/products.py:conv2d
"""

from declared import example, timed

import tvmops
from tvmops import te
from tvmops.frontend.workload import Workload
from tvmops.runtime.processor import has_bfloat16


def matrices(m, k, n, target, flip="", **fields):
    """`flip` names the operands that are stored transposed."""
    a, b = (k, m) if "a" in flip else (m, k), (n, k) if "b" in flip else (k, n)
    others, options = {"p": b[:1], "q": b[1:]}, {"flip": flip} if flip else {}
    return Workload(a, target, gradient=False, others=others, options=options, **fields)


@tvmops.operator(a="m n", b="p q")
def product(a, b, *, flip=""):
    (m, depth), (same, n) = (
        list(x.shape)[:: -1 if name in flip else 1] for name, x in (("a", a), ("b", b))
    )
    te.require(depth == same, "the summed sizes must be equal")
    k = te.reduce_axis((0, depth))

    def element(i, j):
        return te.sum(
            (a[k, i] if "a" in flip else a[i, k]) * (b[j, k] if "b" in flip else b[k, j]), k
        )

    return te.compute((m, n), element)


@product.peer("torch")
@product.peer("numpy")
def _(library, a, b, *, flip):
    return (a.T if "a" in flip else a) @ (b.T if "b" in flip else b)


timed(
    product,
    *(
        matrices(*sizes, 0.9, flip)
        for sizes in ((512, 512, 512), (2048, 2048, 2048), (2048, 768, 3072))
        for flip in ("", "a", "b", "ab")
    ),
    matrices(1000, 999, 1001, 0.85),
    *(matrices(rows, 4096, 4096, 0.85, flip) for rows in (1, 8) for flip in ("", "b")),
    matrices(64, 65536, 64, 0.85),
    # With no instructions for the type, PyTorch's turns at this row take most of an hour.
    *([matrices(2048, 2048, 2048, None, dtype="bfloat16")] if has_bfloat16() else []),
)


@tvmops.operator(a="batch m k", b="batch k n")
def batched(a, b):
    k = te.reduce_axis((0, a.shape[2]))
    shape = (a.shape[0], a.shape[1], b.shape[2])
    return te.compute(shape, lambda t, i, j: te.sum(a[t, i, k] * b[t, k, j], k))


@batched.peer("torch")
@batched.peer("numpy")
def _(library, a, b):
    return a @ b


timed(batched, Workload((96, 128, 64), 0.85, gradient=False, others={"n": (128,)}))

linear_gelu = timed(example("linear_gelu"), Workload((2048, 768), 1.0, others={"outputs": (3072,)}))
gated_mlp = timed(example("gated_mlp"), Workload((1024, 576), 1.0, others={"hidden": (1536,)}))
int8_linear = timed(
    example("int8_linear"),
    Workload((8, 4096), 2.0, extra={"weight": "int8"}, others={"outputs": (4096,)}, gradient=False),
)

IMAGES = (8, 64, 56, 56)
FILTERS = {"filters": (64,), "share": (64,), "high": (3,), "wide": (3,)}
conv2d = timed(
    example("conv2d"),
    Workload(IMAGES, 0.8, others=FILTERS),
    Workload(IMAGES, 0.7, others=FILTERS, options={"stride": 2}),
    Workload(IMAGES, 0.7, others=FILTERS, options={"dilation": 2, "padding": 2}),
)


@tvmops.operator(x="batch channels height width", weight="channels filters high wide")
def transposed(x, weight, *, stride: int = 2, padding: int = 1):
    (batch, channels, height, width), (_, filters, high, wide) = x.shape, weight.shape
    c, r, s = (te.reduce_axis((0, size)) for size in (channels, high, wide))

    def element(n, f, i, j):
        h, w = i + padding - r, j + padding - s
        exists = te.all(h % stride == 0, w % stride == 0, h >= 0, w >= 0)
        exists = te.all(exists, h // stride < height, w // stride < width)
        term = x[n, c, h // stride, w // stride] * weight[c, f, r, s]
        return te.sum(te.if_then_else(exists, term, 0), [c, r, s])

    sizes = (
        (size - 1) * stride - 2 * padding + taps for size, taps in ((height, high), (width, wide))
    )
    return te.compute((batch, filters, *sizes), element)


@transposed.peer("torch")
def _(torch, x, weight, **options):
    return torch.nn.functional.conv_transpose2d(x, weight, **options)


timed(transposed, Workload(IMAGES, 0.7, others={"filters": (64,), "high": (3,), "wide": (3,)}))


@tvmops.operator(x="batch channels time", weight="channels taps")
def causal_depthwise(x, weight):
    k = te.reduce_axis((0, weight.shape[1]))

    def element(b, c, t):
        past = t + k - (weight.shape[1] - 1)
        return te.sum(te.if_then_else(past >= 0, x[b, c, past], 0) * weight[c, k], k)

    return te.compute(x.shape, element)


@causal_depthwise.peer("torch")
def _(torch, x, weight):
    channels, taps = weight.shape
    padded = torch.nn.functional.conv1d(x, weight[:, None], padding=taps - 1, groups=channels)
    return padded[..., : x.shape[-1]]


timed(causal_depthwise, Workload((4, 1024, 2048), 1.5, others={"taps": (4,)}))
