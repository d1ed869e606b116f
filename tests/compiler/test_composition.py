"""Operators that are called inside a body."""

import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, normal, of_rows

import tvmops
from tvmops import Static, te
from tvmops.passes.fuse import nests
from tvmops.runtime.variant import Variant

F = torch.nn.functional


@tvmops.operator(x="*rows cols", gain="cols")
def rms_norm(x, gain, *, eps=1e-6):
    squares = of_rows(te.sum, x, lambda r, k, value: value * value)
    scale = te.compute(squares.shape, lambda r: te.rsqrt(squares[r] / x.shape[1] + eps))
    return te.compute(x.shape, lambda r, c: x[r, c] * scale[r] * gain[c]), scale


@tvmops.operator(x="*all")
def round_through(x):
    return te.compute(x.shape, lambda i: te.round(x[i]))


@round_through.gradient
def _(upstream, x):
    return {"x": upstream}


def test_a_built_in_and_a_users_operator(on_target):
    @tvmops.operator(x="*rows cols", gain="cols")
    def entropy(x, gain, *, eps=0.5):
        log_p = tvmops.log_softmax(rms_norm(x, gain, eps=eps * 2)[0])
        return of_rows(te.sum, log_p, lambda r, k, value: -value * te.exp(value))

    def reference(x, gain, eps):
        log_p = F.rms_norm(x, gain.shape, gain, eps * 2).log_softmax(-1)
        return -(log_p * log_p.exp()).sum(-1)

    assert_like_torch(on_target(entropy), reference, normal(2, 3, 130), normal(130), eps=0.1)


@tvmops.operator(x="a b c")
def along(x, *, axis: Static[int]):
    return tvmops.softmax(tvmops.scale(x, factor=2.0), axis=axis)


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_star_takes_several_axes(axis, on_target):
    for shape in (2, 3, 110), (5, 20, 3), (2, 0, 3):
        assert_like_torch(
            on_target(along), lambda x, axis: (2 * x).softmax(axis), normal(*shape), axis=axis
        )


def test_a_call_on_several_axes_is_as_fused_as_on_one():
    program = along._program(Variant((("x", "float32"),), (), ("x",), (("axis", -1),)))
    assert len(nests(program.function)) == 1


def test_a_star_takes_no_axis():
    @tvmops.operator(x="n")
    def vector(x):
        y, scale = rms_norm(x, x)
        return tvmops.transform(lambda a, b, c: a * b + c, y, scale, 2.0)

    def reference(x):
        return x * x / ((x * x).mean() + 1e-6) + 2

    assert_like_torch(vector, reference, normal(50))


def test_a_gradient_that_is_written_by_hand_is_kept(on_target):
    @tvmops.operator(x="rows cols", step="")
    def quantised(x, step):
        levels = round_through(te.compute(x.shape, lambda r, c: x[r, c] / step()))
        return te.compute(x.shape, lambda r, c: te.sin(levels[r, c] * step()) + x[r, 0])

    def reference(x, step):
        levels = x / step + ((x / step).round() - x / step).detach()
        return (levels * step).sin() + x[:, :1]

    assert_like_torch(on_target(quantised), reference, normal(7, 33), np.array(0.25))


def test_gradients_by_hand_inside_each_other():
    @tvmops.operator(x="n")
    def doubled_slope(x):
        return round_through(x)

    @doubled_slope.gradient
    def _(upstream, x):
        return {"x": tvmops.scale(round_through(upstream), factor=2.0)}

    @tvmops.operator(x="n")
    def outer(x):
        return round_through(doubled_slope(x)), doubled_slope(x)

    upstream = np.full(4, 1.2), np.full(4, 2.9)
    assert outer.value_and_grad(normal(4), upstream=upstream)[1].tolist() == [8] * 4
    assert outer.value_and_grad(normal(4), upstream=(None, upstream[1]))[1].tolist() == [6] * 4


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss(reduction):
    @tvmops.operator(logits="*rows classes", labels="int *rows")
    def tempered(logits, labels, *, smoothing=0.1):
        cooled = tvmops.scale(logits, factor=0.5)
        return tvmops.softmax_with_cross_entropy(
            cooled, labels, label_smoothing=smoothing, reduction=reduction
        )

    def reference(logits, labels):
        return F.cross_entropy(logits * 0.5, labels, label_smoothing=0.1, reduction=reduction)

    assert_like_torch(tempered, reference, normal(4, 9), np.array([3, -100, 8, 0]))
    with pytest.raises(tvmops.InvalidArgumentError, match=r"labels\[1\] is 9"):
        tempered(normal(2, 9), [0, 9])
    assert tempered(normal(2, 9).astype(np.float16), [0, 1]).dtype == np.float32


def test_the_fused_head():
    @tvmops.operator(hidden="rows width", matrix="classes width", bias="classes", labels="int rows")
    def head(hidden, matrix, bias, labels):
        return tvmops.linear_cross_entropy(hidden, matrix, labels, bias=bias)

    def reference(hidden, matrix, bias, labels):
        return F.cross_entropy(F.linear(hidden, matrix, bias), labels)

    assert_like_torch(
        head, reference, normal(3, 5), normal(7, 5), normal(7), np.array([6, -100, 0])
    )


def test_an_edit_of_the_inner_operator_is_seen_without_a_trace_at_each_call():
    factor = [2.0]

    @tvmops.operator(x="n")
    def inner(x):
        return te.compute(x.shape, lambda i: x[i] * factor[0])

    @tvmops.operator(x="n")
    def outer(x):
        return inner(x)

    assert outer._version() is not None
    assert_close(outer(np.ones(2)), [2, 2])
    factor[0] = 3.0
    assert_close(outer(np.ones(2)), [3, 3])


def test_sizes_that_must_agree_are_checked_at_each_call():
    @tvmops.operator(x="rows cols", gain="n")
    def normed(x, gain):
        return rms_norm(x, gain)[0]

    assert normed(normal(2, 3), normal(3)).shape == (2, 3)
    with pytest.raises(
        tvmops.InvalidArgumentError, match=r"^normed: gain of rms_norm does not fit"
    ):
        normed(normal(2, 3), normal(4))


MISTAKES = {
    "has 2 axes": lambda x, n: rms_norm(x, x),
    "must be a TE tensor": lambda x, n: rms_norm(x, np.ones(3)),
    "gain is missing": lambda x, n: rms_norm(x),
    "no argument named out": lambda x, n: tvmops.softmax(x, out=x),
    "tvmops.Static": lambda x, n: tvmops.softmax(x, axis=n),
    "has no gradient": lambda x, n: tvmops.scale(x, factor=x[0, 0]),
    "but x has 2 axes": lambda x, n: tvmops.softmax(x, axis=2),
    "must be float": lambda x, n: tvmops.softmax(te.compute(x.shape, lambda r, c: r)),
    "not of an array's elements": lambda x, n: te.require(x[0, 0] > 0, "positive") or x,
    "needs a test": lambda x, n: te.require("yes", "no") or x,
    "never so": lambda x, n: te.require(x.ndim == 3, "never so") or x,
    "int8, uint8, int32": lambda x, n: te.stored_as(x, "int16"),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_a_mistake(said):
    @tvmops.operator(x="rows cols")
    def mine(x, *, n=1):
        return MISTAKES[said](x, n)

    with pytest.raises(tvmops.Error, match=f"^mine: .*{said}"):
        mine(normal(2, 3))


def test_te_tensors_outside_a_body():
    with pytest.raises(tvmops.UnsupportedError, match="only inside the body"):
        tvmops.softmax(te.placeholder((2, 3)))


def test_a_bundles_operator_has_no_stages(library_folder):
    kernels = tvmops.load(library_folder)

    @tvmops.operator(x="n")
    def mine(x):
        return kernels.softmax(x)

    with pytest.raises(tvmops.UnsupportedError, match="a bundle holds no declaration"):
        mine(normal(3))


def test_an_inner_call_checks_the_options_that_it_is_handed():
    @tvmops.operator(x="r c", labels="int r")
    def loss(x, labels, *, low=-1.0, smoothing=0.1):
        clipped = tvmops.clip(x, low=low, high=1.0)
        return tvmops.softmax_with_cross_entropy(clipped, labels, label_smoothing=2 * smoothing)

    @tvmops.operator(x="r c")
    def reversed_bounds(x):
        return tvmops.clip(x, low=1.0, high=0.0)

    x = normal(2, 3)
    expected = tvmops.softmax_with_cross_entropy(x.clip(-1, 1), [0, 2], label_smoothing=0.2)
    assert_close(loss(x, [0, 2]), expected)
    for call, message in (
        (lambda: loss(x, [0, 2], low=2.0), "low of clip must be at most high"),
        (lambda: loss(x, [0, 2], smoothing=0.6), "label_smoothing of .* from 0 to 1"),
        (lambda: reversed_bounds(x), "low of clip must be at most high"),
    ):
        with pytest.raises(tvmops.InvalidArgumentError, match=message):
            call()


def test_a_probability_out_of_range_is_nan_in_an_inner_call():
    @tvmops.operator(p="r c", labels="int r")
    def losses(p, labels):
        return tvmops.cross_entropy_from_probs(p, labels, reduction="none")

    found = losses(np.array([[-1, 0.5], [-1, 0.5], [0.5, 3]]), [0, 1, 1])
    np.testing.assert_allclose(found, [np.nan, np.log(2), np.nan])
