"""Windows with strides that are options, and their gradients."""

import torch.nn.functional as F
from declaring import assert_like_torch, normal, over

import tvmops
from tvmops import te


def test_frames_near_and_far_apart():
    @tvmops.operator(x="rows n")
    def frames(x, *, width: int, hop: int, padding: int):
        def element(r, f, k):
            at = f * hop + k - padding
            return te.if_then_else(te.all(at >= 0, at < x.shape[1]), x[r, at], 0)

        count = (x.shape[1] + 2 * padding - width) // hop + 1
        return te.compute((x.shape[0], count, width), element)

    def reference(x, width, hop, padding):
        return F.pad(x, (padding, padding)).unfold(1, width, hop)

    for width, hop, padding in (400, 160, 0), (7, 3, 2), (9, 20, 27), (33, 5, 4):
        assert_like_torch(
            frames, reference, normal(16, 16000), width=width, hop=hop, padding=padding
        )


def test_a_maximum_over_short_and_long_windows():
    @tvmops.operator(x="rows n")
    def pool(x, *, width: int, stride: int):
        shape = x.shape[0], (x.shape[1] - width) // stride + 1
        return te.compute(shape, lambda r, t: over(te.max, width, lambda k: x[r, t * stride + k]))

    def reference(x, width, stride):
        return F.max_pool1d(x, width, stride)

    for width, stride in (2, 1), (3, 2), (5, 4), (40, 13):
        assert_like_torch(pool, reference, normal(3, 700), width=width, stride=stride)


def test_upsampling_along_two_axes():
    @tvmops.operator(x="n m")
    def larger(x, *, by: int):
        return te.compute([size * by for size in x.shape], lambda i, j: x[i // by, j // by])

    def reference(x, by):
        return x.repeat_interleave(by, 0).repeat_interleave(by, 1)

    assert_like_torch(larger, reference, normal(3, 37), by=3)
