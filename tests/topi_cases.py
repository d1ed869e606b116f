"""A call of each function of TVM's operator library, beside the same in PyTorch."""

# ruff: noqa: B008 (a default binds a function of the loop)

import inspect

import numpy as np
import torch
import torch.nn.functional as F
from declaring import normal
from tvm import tirx, topi
from tvm.topi import nn

import tvmops

M, T, IMAGE = (4, 6), (2, 4, 6), (2, 4, 6, 8)
CASES = {}


def case(name, ours, theirs, *shapes):
    """A shape is of floats. A list is an input of integers."""
    CASES[name] = ours, theirs, shapes or (M,)


def operator_of(name, fixed):
    """Equal sizes share an axis's name, unless the sizes are `fixed`."""
    ours, _, shapes = CASES[name]

    def words(shape):
        axes = " ".join(
            str(n) if fixed else f"n{n}"
            for n in (np.shape(shape) if isinstance(shape, list) else shape)
        )
        return f"int {axes}" if isinstance(shape, list) else axes

    def body(*tensors, **named):
        returned = ours(*tensors, *named.values())
        return (
            returned[0]
            if isinstance(returned, list | tuple) or type(returned).__name__ == "Array"
            else returned
        )

    names = "abcde"[: len(shapes)]
    body.__signature__ = inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    )
    return tvmops.operator(**dict(zip(names, map(words, shapes), strict=True)))(body)


def arrays_of(name):
    return [
        np.array(s) if isinstance(s, list) else normal(*s, seed=n)
        for n, s in enumerate(CASES[name][2])
    ]


def _of_elements(name, theirs=None, domain=lambda x: x):
    ours, theirs = getattr(topi, name), theirs or getattr(torch, name)
    case(name, lambda x: ours(domain(x)), lambda x: theirs(domain(x)))


for _name in [
    "negative",
    "exp",
    "erf",
    "tanh",
    "tan",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "asinh",
    "atan",
    "floor",
    "ceil",
    "sign",
    "trunc",
    "abs",
]:
    _of_elements(_name)
for _name in "isnan", "isfinite", "isinf", "round", "sigmoid":
    _of_elements(_name)
for _name in "log", "log2", "log10", "sqrt", "rsqrt", "acosh":
    _of_elements(_name, domain=lambda x: x * x + 1.5)
for _name in "acos", "asin", "atanh":
    _of_elements(_name, domain=lambda x: x * 0.25)
_of_elements("identity", torch.clone)
for _name, _theirs in {
    **{name: name for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: name for name in ("atan2", "greater", "less", "greater_equal", "less_equal")},
    **{"equal": "eq", "not_equal": "ne", "log_add_exp": "logaddexp", "mod": "fmod"},
    "floor_mod": "remainder",
}.items():
    case(_name, getattr(topi, _name), getattr(torch, _theirs), M, (6,))
case("floor_divide", topi.floor_divide, lambda a, b: (a / b).floor(), M, (6,))
case("power", lambda a, b: topi.power(a * a, b), lambda a, b: (a * a) ** b, M, M)
for _name in "logical_and", "logical_or", "logical_xor":
    case(
        _name,
        lambda a, b, f=getattr(topi, _name): f(topi.greater(a, b), topi.less(a, 0.0)),
        lambda a, b, f=getattr(torch, _name): f(a > b, a < 0),
        M,
        M,
    )
case("logical_not", lambda a: topi.logical_not(topi.less(a, 0.0)), lambda a: a >= 0)
for _name in "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift":
    _theirs = getattr(torch, _name if "bit" in _name else f"bitwise_{_name}")
    case(
        _name,
        lambda a, i, j, f=getattr(topi, _name): f(i, j),
        lambda a, i, j, f=_theirs: f(i, j),
        M,
        [9, 5, 3],
        [1, 2, 3],
    )
case("bitwise_not", lambda a, i: topi.bitwise_not(i), lambda a, i: ~i, M, [9, 5, 3])
case("clip", lambda x: topi.clip(x, -0.5, 0.25), lambda x: x.clip(-0.5, 0.25))
case("cast", lambda x: topi.cast(x * 3, "int64"), lambda x: (x * 3).long())
case("elemwise_sum", lambda a, b: topi.elemwise_sum([a, b, a]), lambda a, b: 2 * a + b, M, M)
case("full", lambda x: x * topi.full(x.shape, x.dtype, 1.5), lambda x: x * 1.5)
case("full_like", lambda x: x * topi.full_like(x, 1.5), lambda x: x * 1.5)
case("eye", lambda x: x * topi.eye(*x.shape, dtype=x.dtype), lambda x: x * torch.eye(4, 6))
case("arange", lambda x: x * topi.arange(0, x.shape[1], 1, x.dtype), lambda x: x * torch.arange(6))

for _name, _theirs in ("sum", torch.sum), ("max", torch.amax), ("min", torch.amin):
    case(
        _name,
        lambda x, f=getattr(topi, _name): f(x, (0, 2), True),
        lambda x, f=_theirs: f(x, (0, 2), True),
        T,
    )
for _name in "prod", "argmax", "argmin":
    case(
        _name,
        lambda x, f=getattr(topi, _name): f(x, 1),
        lambda x, f=getattr(torch, _name): f(x, 1),
        T,
    )
for _name in "any", "all":
    case(
        _name,
        lambda x, f=getattr(topi, _name): f(topi.less(x, 0.5), 0),
        lambda x, f=getattr(torch, _name): f(x < 0.5, 0),
        T,
    )
case("collapse_sum", lambda x: topi.collapse_sum(x, x.shape[1:]), lambda x: x.sum(0), T)
case("cumsum", lambda x: topi.cumsum(x, 1), lambda x: x.cumsum(1))
case("cumprod", lambda x: topi.cumprod(x), lambda x: x.ravel().cumprod(0))
case("cumsum exclusive", lambda x: topi.cumsum(x, 0, exclusive=True), lambda x: x.cumsum(0) - x)
case("sort", topi.sort, lambda x: x.sort()[0])
case("argsort", topi.argsort, lambda x: x.argsort())
case("topk", lambda x: topi.topk(x, 2), lambda x: x.topk(2)[0])

case("expand_dims", lambda x: topi.expand_dims(x, 1), lambda x: x[:, None])
case("expand_like", lambda a, b: topi.expand_like(a, b, [0]), lambda a, b: a.expand_as(b), M, T)
case("squeeze", lambda x: topi.squeeze(topi.sum(x, 1, True)), lambda x: x.sum(1), T)
case("transpose", lambda x: topi.transpose(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1), T)
case("flip", lambda x: topi.flip(x, 1), lambda x: x.flip(1))
case("reshape", lambda x: topi.reshape(x, (x.shape[1], x.shape[0])), lambda x: x.reshape(6, 4))
case(
    "strided_slice", lambda x: topi.strided_slice(x, [1, 0], [3, 6], [1, 2]), lambda x: x[1:3, ::2]
)
case("concatenate", lambda a, b: topi.concatenate([a, b], 1), lambda *x: torch.cat(x, 1), M, (4, 3))
case("stack", lambda a, b: topi.stack([a, b], 1), lambda *x: torch.stack(x, 1), M, M)
case("split", lambda x: topi.split(x, 2, 1), lambda x: x[:, :3])
case("repeat", lambda x: topi.repeat(x, 3, 1), lambda x: x.repeat_interleave(3, 1))
case("tile", lambda x: topi.tile(x, (2, 3)), lambda x: x.tile(2, 3))
case("broadcast_to", lambda a, b: topi.broadcast_to(a, b.shape), lambda a, b: a.expand_as(b), M, T)
case(
    "meshgrid", lambda *x: topi.meshgrid(x, "ij"), lambda a, b: a[:, None].expand(4, 6), (4,), (6,)
)
case(
    "layout_transform",
    lambda x: topi.layout_transform(x, "NCHW", "NHWC"),
    lambda x: x.permute(0, 2, 3, 1),
    IMAGE,
)
case("sliding_window", lambda x: topi.sliding_window(x, 1, [3], [2]), lambda x: x.unfold(1, 3, 2))
case("trilu", lambda x: topi.trilu(x, tirx.const(1), True), lambda x: x.triu(1))
case("where", lambda a, b: topi.where(topi.less(a, b), a, b), torch.minimum, M, M)
case("take", lambda x, i: topi.take(x, i, 1), lambda x, i: x[:, i], M, [5, 0, 5])
case("gather", lambda x, i: topi.gather(x, 1, i), lambda x, i: x.gather(1, i), M, [[5, 0, 5]] * 4)
case("gather_nd", topi.gather_nd, lambda x, i: x[i[0], i[1]], M, [[3, 0, 3], [1, 5, 1]])
case("adv_index", lambda x, i: topi.adv_index(x, [i]), lambda x, i: x[i], M, [3, 0, 3])
case("index_tensor", lambda x, i: topi.index_tensor(x, [i]), lambda x, i: x[i], M, [3, 0, 3])
case(
    "one_hot",
    lambda x, i: x * topi.one_hot(i, 1.0, 0.0, 6, 1, x.dtype),
    lambda x, i: x * F.one_hot(i, 6),
    M,
    [5, 0, 5, 2],
)
case(
    "sequence_mask",
    lambda x, n: topi.sequence_mask(x, n, 0, 1),
    lambda x, n: x * (torch.arange(6) < n[:, None]),
    M,
    [5, 0, 6, 2],
)
case(
    "reverse_sequence", lambda x, n: topi.reverse_sequence(x, n), lambda x, n: x.flip(1), M, [6] * 4
)
case("matrix_set_diag", topi.matrix_set_diag, torch.diagonal_scatter, M, (4,))
case("shape", lambda x: topi.shape(x), lambda x: torch.tensor(x.shape))
case("tensor_size", lambda x: topi.tensor_size(x), lambda x: torch.tensor(x.numel()))
case(
    "slice_scatter",
    lambda a, b: topi.slice_scatter(a, b, 1, 4, 1, 1),
    lambda a, b: a.slice_scatter(b, 1, 1, 4),
    M,
    (4, 3),
)
case(
    "scatter_elements",
    lambda a, i, b: topi.scatter_elements(a, i, b, 1, "add"),
    lambda a, i, b: a.scatter_add(1, i, b),
    M,
    [[5, 0, 5]] * 4,
    (4, 3),
)
case("searchsorted", topi.searchsorted, torch.searchsorted, (6,), (4,))
case("matmul", lambda a, b: topi.matmul(a, b, transp_b=True), lambda a, b: a @ b.T, M, (3, 6))
case("tensordot", lambda a, b: topi.tensordot(a, b, 2), lambda a, b: torch.tensordot(a, b, 2), T, M)
case("einsum", lambda *x: topi.einsum("bij,kj->bik", *x), lambda a, b: a @ b.T, T, (3, 6))

case("nn.relu", nn.relu, F.relu)
case("nn.leaky_relu", lambda x: nn.leaky_relu(x, 0.125), lambda x: F.leaky_relu(x, 0.125))
case("nn.softplus", nn.softplus, F.softplus)
case("nn.prelu", nn.prelu, F.prelu, IMAGE, (4,))
case("nn.softmax", lambda x: nn.softmax(x, 1), lambda x: x.softmax(1), T)
case("nn.log_softmax", nn.log_softmax, lambda x: x.log_softmax(-1))
case(
    "nn.nll_loss",
    lambda x, i, w: nn.nll_loss(x, i, w, "none", -100),
    lambda x, i, w: -(x * w).gather(1, i[:, None])[:, 0],
    M,
    [5, 0, 5, 2],
    (6,),
)
case("nn.flatten", nn.flatten, lambda x: x.flatten(1), T)
case("nn.dense", nn.dense, F.linear, M, (3, 6), (3,))
case("nn.matmul", nn.matmul, torch.matmul, M, (6, 3))
case("nn.batch_matmul", nn.batch_matmul, lambda a, b: a @ b.mT, T, (2, 3, 6))
case(
    "nn.scale_shift_nchw",
    nn.scale_shift_nchw,
    lambda x, a, b: x * a[:, None, None] + b[:, None, None],
    IMAGE,
    (4,),
    (4,),
)
case(
    "nn.layer_norm",
    lambda *x: nn.layer_norm(*x, [2], 0.125),
    lambda x, *w: F.layer_norm(x, (6,), *w, 0.125),
    T,
    (6,),
    (6,),
)
case(
    "nn.rms_norm",
    lambda *x: nn.rms_norm(*x, [2], 0.125),
    lambda x, w: F.rms_norm(x, (6,), w, 0.125),
    T,
    (6,),
)
case(
    "nn.group_norm",
    lambda *x: nn.group_norm(*x, 2, 1, [2, 3], 0.125),
    lambda x, *w: F.group_norm(x, 2, *w, 0.125),
    IMAGE,
    (4,),
    (4,),
)
case(
    "nn.instance_norm",
    lambda *x: nn.instance_norm(*x, 1, [2, 3], 0.125),
    lambda x, *w: F.group_norm(x, 4, *w, 0.125),
    IMAGE,
    (4,),
    (4,),
)
case(
    "nn.batch_norm",
    lambda x, a, b: nn.batch_norm(x, a, b, b, b, 1, 0.125, training=True),
    lambda x, *w: F.batch_norm(x, None, None, *w, True, eps=0.125),
    IMAGE,
    (4,),
    (4,),
)
case(
    "nn.lrn",
    lambda x: nn.lrn(x, 3, 1, 0.5, 0.75, 2),
    lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2),
    IMAGE,
)
for _kind in "max", "avg":
    _pool, _adaptive = (
        lambda n, form=form, kind=_kind: getattr(F, form.format(kind, n))
        for form in ("{}_pool{}d", "adaptive_{}_pool{}d")
    )
    for _n, _shape in (1, T), (2, IMAGE), (3, (1, 2, 4, 6, 8)):
        case(
            f"nn.pool{_n}d {_kind}",
            lambda x, n=_n, kind=_kind: getattr(nn, f"pool{n}d")(
                x, [3] * n, [2] * n, [1] * n, [1] * 2 * n, kind
            ),
            lambda x, f=_pool(_n): f(x, 3, 2, 1),
            _shape,
        )
        _ours = getattr(nn, "adaptive_pool" + ("" if _n == 2 else f"{_n}d"))
        case(
            f"nn.{_ours.__name__} {_kind}",
            lambda x, f=_ours, n=_n, kind=_kind: f(x, [5, 3, 4][-n:], kind),
            lambda x, f=_adaptive(_n), n=_n: f(x, [5, 3, 4][-n:]),
            _shape,
        )
    case(
        f"nn.global_pool {_kind}",
        lambda x, kind=_kind: nn.global_pool(x, kind),
        lambda x, f=_adaptive(2): f(x, 1),
        IMAGE,
    )
case(
    "nn.pad", lambda x: nn.pad(x, [0, 1], [2, 0], 0.5), lambda x: F.pad(x, (1, 0, 0, 2), value=0.5)
)
for _name, _mode in {
    "reflect": "reflect",
    "replicate": "replicate",
    "circular": "circular",
}.items():
    case(
        f"nn.{_name}_pad",
        lambda x, f=getattr(nn, f"{_name}_pad"): f(x, [0, 0, 2], [0, 0, 1]),
        lambda x, mode=_mode: F.pad(x, (2, 1), mode),
        T,
    )
case(
    "nn.mirror_pad",
    lambda x: nn.mirror_pad(x, [0, 0, 2], [0, 0, 1], "REFLECT"),
    lambda x: F.pad(x, (2, 1), "reflect"),
    T,
)
case(
    "nn.dilate",
    lambda x: nn.dilate(x, [1, 2]),
    lambda x: torch.stack([x, 0 * x], 2).flatten(1)[:, :-1],
)
case(
    "nn.depth_to_space",
    lambda x: nn.depth_to_space(x, 2, mode="CRD"),
    lambda x: F.pixel_shuffle(x, 2),
    IMAGE,
)
case(
    "nn.space_to_depth",
    lambda x: nn.space_to_depth(x, 2),
    lambda x: F.pixel_unshuffle(x, 2),
    (2, 1, 6, 8),
)
for _method, _mode in ("nearest_neighbor", "nearest"), ("bilinear", "bilinear"):
    case(
        f"nn.upsampling {_mode}",
        lambda x, method=_method: nn.upsampling(
            x, 2, 2, method=method, align_corners=method == "bilinear"
        ),
        lambda x, mode=_mode: F.interpolate(
            x, scale_factor=2, mode=mode, align_corners=mode == "bilinear" or None
        ),
        IMAGE,
    )
case(
    "nn.conv1d",
    lambda x, w: nn.conv1d(x, w, 2, 1),
    lambda x, w: F.conv1d(x, w, None, 2, 1),
    T,
    (5, 4, 3),
)
case(
    "nn.conv2d",
    lambda x, w: nn.conv2d(x, w, 2, 1, 1),
    lambda x, w: F.conv2d(x, w, None, 2, 1),
    IMAGE,
    (5, 4, 3, 3),
)
case(
    "nn.conv2d_nhwc",
    lambda x, w: nn.conv2d_nhwc(x, w, 1, 1, 1, x.dtype),
    lambda x, w: F.conv2d(x.movedim(3, 1), w.permute(3, 2, 0, 1), padding=1).movedim(1, 3),
    IMAGE,
    (3, 3, 8, 5),
)
case(
    "nn.group_conv2d_nchw",
    lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
    lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 2),
    IMAGE,
    (6, 2, 3, 3),
)
case(
    "nn.depthwise_conv2d_nchw",
    lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
    lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 4),
    IMAGE,
    (4, 1, 3, 3),
)
case(
    "nn.conv3d_ncdhw",
    lambda x, w: nn.conv3d_ncdhw(x, w, 1, 0, 1, 1),
    F.conv3d,
    (1, 2, 4, 6, 8),
    (5, 2, 3, 3, 3),
)
case(
    "nn.conv1d_transpose_ncw",
    lambda x, w: nn.conv1d_transpose_ncw(x, w, 2, 1, x.dtype, 0),
    lambda x, w: F.conv_transpose1d(x, w, None, 2, 1),
    T,
    (4, 5, 3),
)
case(
    "nn.conv2d_transpose_nchw",
    lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), 1, x.dtype, (0, 0)),
    lambda x, w: F.conv_transpose2d(x, w, None, 2, 1),
    IMAGE,
    (4, 5, 3, 3),
)
case("nn.lstm", nn.lstm, None, T, (12, 6), (12, 3))

case("fast_exp", topi.fast_exp, torch.exp)
case("fast_tanh", topi.fast_tanh, torch.tanh)
case("fast_erf", topi.fast_erf, torch.erf)
case("nn.fast_softmax", nn.fast_softmax, lambda x: x.softmax(-1))
case("reinterpret", lambda x: topi.reinterpret(x, "int64"), None)
case("index_put", lambda x, i, v: topi.index_put(x, (i,), v), None, (6,), [3, 0], (2,))
case("scatter_nd", lambda x, i, v: topi.scatter_nd(x, i, v, "add"), None, (6,), [[3, 0]], (2,))
case("dft", lambda a, b: topi.dft(a, b, tirx.const(False)), None, M, M)
case(
    "unravel_index",
    lambda x, i, n: topi.unravel_index(i, n),
    lambda x, i, n: torch.stack(torch.unravel_index(i, (4, 6))),
    M,
    [7, 0, 23],
    [4, 6],
)
case(
    "sparse_to_dense",
    lambda v, i: topi.sparse_to_dense(i, (6,), v, 0.0),
    lambda v, i: v.new_zeros(6).index_add(0, i, v),
    (2,),
    [3, 0],
)
case(
    "hamming_window",
    lambda x: x * topi.hamming_window(6, False, 0.5, 0.25, x.dtype),
    lambda x: x * torch.hamming_window(6, False, 0.5, 0.25, dtype=x.dtype),
)
case(
    "nn.conv1d_nwc",
    lambda x, w: nn.conv1d_nwc(x, w, 1, 1),
    lambda x, w: F.conv1d(x.mT, w.permute(2, 1, 0), padding=1).mT,
    T,
    (3, 6, 5),
)
case(
    "nn.group_conv1d_ncw",
    lambda x, w: nn.group_conv1d_ncw(x, w, 1, 1, 1, 2),
    lambda x, w: F.conv1d(x, w, None, 1, 1, 1, 2),
    T,
    (6, 2, 3),
)
case(
    "nn.depthwise_conv2d_nhwc",
    lambda x, w: nn.depthwise_conv2d_nhwc(x, w, 1, 1, 1),
    lambda x, w: F.conv2d(x.movedim(3, 1), w.permute(2, 3, 0, 1), None, 1, 1, 1, 8).movedim(1, 3),
    IMAGE,
    (3, 3, 8, 1),
)
case(
    "nn.conv3d_transpose_ncdhw",
    lambda x, w: nn.conv3d_transpose_ncdhw(x, w, (2, 2, 2), 1, x.dtype, (0, 0, 0)),
    lambda x, w: F.conv_transpose3d(x, w, None, 2, 1),
    (1, 2, 4, 6, 8),
    (2, 5, 3, 3, 3),
)
case(
    "nn.group_conv2d_transpose_nchw",
    lambda x, w: nn.group_conv2d_transpose_nchw(x, w, (2, 2), 1, x.dtype, (0, 0), 2),
    lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 0, 2),
    IMAGE,
    (4, 5, 3, 3),
)
case(
    "nn.conv2d_winograd_nchw",
    lambda x, w: nn.conv2d_winograd_nchw(x, w, 1, 1, 1, x.dtype),
    lambda x, w: F.conv2d(x, w, None, 1, 1),
    IMAGE,
    (5, 4, 3, 3),
)
case(
    "nn.deformable_conv2d_nchw",
    lambda x, w: nn.deformable_conv2d_nchw(
        x, topi.full((2, 18, 4, 6), x.dtype, 0.0), w, 1, 0, 1, 1, 1, x.dtype
    ),
    F.conv2d,
    IMAGE,
    (5, 4, 3, 3),
)
case(
    "nn.correlation_nchw",
    lambda a, b: nn.correlation_nchw(a, b, 1, 0, 1, 1, 0, True),
    lambda a, b: (a * b).mean(1, True),
    IMAGE,
    IMAGE,
)
case(
    "nn.pool_grad",
    lambda g, x: nn.pool_grad(g, x, [2, 2], [2, 2], [0] * 4, "avg"),
    lambda g, x: F.interpolate(g, scale_factor=2) / 4,
    (2, 4, 3, 4),
    IMAGE,
)
case(
    "nn.upsampling3d",
    lambda x: nn.upsampling3d(x, 2, 2, 2, coordinate_transformation_mode="asymmetric"),
    lambda x: F.interpolate(x, scale_factor=2),
    (1, 2, 4, 6, 8),
)
case(
    "nn.fifo_buffer",
    lambda a, b: nn.fifo_buffer(a, b, 1),
    lambda a, b: torch.cat([b[:, 3:], a], 1),
    (4, 3),
    M,
)
case(
    "nn.space_to_batch_nd",
    lambda x: nn.space_to_batch_nd(x, [2], [0], [0]),
    lambda x: torch.cat([x[:, ::2], x[:, 1::2]]),
    T,
)
case(
    "nn.batch_to_space_nd",
    lambda x: nn.batch_to_space_nd(x, [2], [0], [0]),
    lambda x: x.transpose(0, 1).reshape(1, 8, 6),
    T,
)
case(
    "nn.binarize_pack",
    nn.binarize_pack,
    lambda x: ((x >= 0) << torch.arange(31, -1, -1)).sum(1, True),
    (2, 32),
)
