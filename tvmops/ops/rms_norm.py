"""Root-mean-square normalisation."""

from typing import Any

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload, on_cuda
from tvmops.ops._rows import LARGEST, Tensor, row_sum


@declare_traced(
    x="*rows columns",
    gain="columns",
    eps={"low": 0.0, "high": LARGEST},
    offset={"low": -LARGEST, "high": LARGEST},
)
def rms_norm(x: Tensor, gain: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * (offset + gain), with the mean along the last axis."""
    squares = row_sum(x, lambda r, c: x[r, c] * x[r, c], "squares")
    inverse = te.compute(squares.shape, lambda r: te.rsqrt(squares[r] / x.shape[1] + eps))
    return te.compute(x.shape, lambda r, c: x[r, c] * inverse[r] * (offset + gain[c]), "rms_norm")


@rms_norm.reference
def _reference(x: Any, gain: Any, *, eps: float, offset: float) -> Any:
    squares = (x * x).sum(-1, keepdims=True)
    return x / np.sqrt(squares / max(x.shape[-1], 1) + eps) * (offset + gain)


part(rms_norm, "settings")(lambda: [{}, {"eps": 0.1, "offset": 1.0}])


@rms_norm.peer("torch")
def _torch(torch: Any, x: Any, gain: Any, *, eps: float, offset: float) -> Any:
    return torch.nn.functional.rms_norm(x, gain.shape, gain + offset if offset else gain, eps)


@rms_norm.peer("jax")
def _jax(jax: Any, x: Any, gain: Any, *, eps: float, offset: float) -> Any:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * (offset + gain)


part(rms_norm, "workloads")(lambda: [Workload((8192, 4096), 1.2), *on_cuda((32768, 4096))])
