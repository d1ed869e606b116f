"""Gathers, scatters, top-k and quantisation, each with its PyTorch twin."""

import tvmops
from tvmops import te


@tvmops.operator(table="words cols", ids="int bags size")
def embedding_bag(table, ids):
    k = te.reduce_axis((0, ids.shape[1]))
    return te.compute((ids.shape[0], table.shape[1]), lambda b, c: te.sum(table[ids[b, k], c], k))


embedding_bag.peer("torch")(
    lambda torch, table, ids: torch.nn.functional.embedding_bag(ids, table, mode="sum")
)


@tvmops.operator(x="nodes cols", sources="int edges", targets="int edges")
def message_passing(x, sources, targets):
    extents = sources.shape[0], x.shape[1]
    return te.scatter(x.shape, extents, lambda e, c: ((targets[e], c), x[sources[e], c]))


message_passing.peer("torch")(
    lambda torch, x, sources, targets: torch.zeros_like(x).index_add(
        0, targets, x.index_select(0, sources)
    )
)


@tvmops.operator(logits="*tokens experts")
def router(logits, *, k: int = 4):
    """Each token's best experts, with a softmax over those."""
    best, experts = te.topk(logits, k)
    return tvmops.softmax(best), experts


@router.peer("torch")
def _(torch, logits, *, k):
    best, experts = logits.topk(k)
    return best.softmax(-1), experts


@tvmops.operator(x="*blocks 64")
def fake_int8(x):
    """Each block is rounded to int8 under its own scale. The gradient goes straight through."""
    k = te.reduce_axis((0, 64))
    peak = te.compute(x.shape[:1], lambda b: te.max(te.abs(x[b, k]), k))

    def rounded(b, c):
        step = te.max(peak[b], 1e-30) / 127
        return x[b, c] + te.stop_gradient(te.round(x[b, c] / step) * step - x[b, c])

    return te.compute(x.shape, rounded)


@fake_int8.peer("torch")
def _(torch, x):
    step = x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return x + ((x / step).round() * step - x).detach()
