"""Focal loss: cross-entropy that counts a row less as its prediction gets better.

tvmops check examples/focal_loss.py:focal_loss
tvmops bench examples/focal_loss.py:focal_loss --shape 512x50257
"""

import tvmops
from tvmops import te


@tvmops.operator(logits="*rows classes", labels="int *rows")
def focal_loss(logits, labels, *, gamma=2.0, ignore_index=-100):
    """-(1 - p)**gamma * log(p) for each row, where p is the softmax at the row's label."""
    rows, classes = logits.shape
    j, k = te.reduce_axis((0, classes)), te.reduce_axis((0, classes))
    peak = te.compute((rows,), lambda r: te.max(logits[r, j], axis=j))
    total = te.compute((rows,), lambda r: te.sum(te.exp(logits[r, k] - peak[r]), axis=k))

    def loss(r):
        log_p = logits[r, labels[r]] - peak[r] - te.log(total[r])
        focus = te.power(1 - te.exp(log_p), gamma)
        return te.if_then_else(labels[r] == ignore_index, 0, -focus * log_p)

    return te.compute((rows,), loss)


@focal_loss.peer("torch")
def in_torch(torch, logits, labels, *, gamma, ignore_index):
    surprise = torch.nn.functional.cross_entropy(
        logits.flatten(0, -2), labels.ravel(), ignore_index=ignore_index, reduction="none"
    )
    return ((-torch.expm1(-surprise)) ** gamma * surprise).reshape(labels.shape)


@focal_loss.peer("jax")
def in_jax(jax, logits, labels, *, gamma, ignore_index):
    hit = jax.numpy.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
    surprise = jax.nn.logsumexp(logits, -1) - hit
    return (labels != ignore_index) * (-jax.numpy.expm1(-surprise)) ** gamma * surprise
