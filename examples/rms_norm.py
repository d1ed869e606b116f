"""RMS norm, with derived gradients for the input and the gain.

tvmops check examples/rms_norm.py:rms_norm
tvmops bench examples/rms_norm.py:rms_norm --shape 8192x4096
"""

import tvmops
from tvmops import te


@tvmops.operator(x="*rows cols", gain="cols")
def rms_norm(x, gain, *, eps=1e-6):
    """Divide each row by the root of its mean square, and multiply each column by its gain."""
    k = te.reduce_axis((0, x.shape[1]))
    squares = te.compute(x.shape[:1], lambda r: te.sum(x[r, k] * x[r, k], axis=k))
    inverse = te.compute(x.shape[:1], lambda r: te.rsqrt(squares[r] / x.shape[1] + eps))
    return te.compute(x.shape, lambda r, c: x[r, c] * inverse[r] * gain[c])


@rms_norm.peer("torch")
def in_torch(torch, x, gain, *, eps):
    return torch.nn.functional.rms_norm(x, gain.shape, gain, eps)


@rms_norm.peer("jax")
def in_jax(jax, x, gain, *, eps):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain
