"""The activation of a gated MLP: SwiGLU and GeGLU."""

import math
from typing import Any, Literal

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload, on_cuda
from tvmops.ops._rows import Tensor

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)  # Of the tanh that stands for erf in a GELU.


@declare_traced(gate="*rows columns", value="*rows columns")
def gated_activation(
    gate: Tensor, value: Tensor, *, activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
) -> Tensor:
    """activation(gate) * value. "gelu_tanh" is the GELU that is approximated by tanh."""

    def share(x: Tensor) -> Tensor:
        if activation == "gelu":
            return 0.5 * (1 + te.erf(x * math.sqrt(0.5)))
        return te.sigmoid(x if activation == "silu" else 2 * _SLOPE * x * (1 + _CUBIC * x * x))

    return te.compute(gate.shape, lambda r, c: gate[r, c] * share(gate[r, c]) * value[r, c])


@gated_activation.reference
def _reference(gate: Any, value: Any, *, activation: str) -> Any:
    if activation == "gelu":
        return gate * np.vectorize(math.erfc, [float])(-gate * math.sqrt(0.5)) / 2 * value
    logit = gate if activation == "silu" else 2 * _SLOPE * (gate + _CUBIC * gate**3)
    return gate * np.exp(-np.logaddexp(0, -logit)) * value


part(gated_activation, "settings")(
    lambda: [{}, {"activation": "gelu"}, {"activation": "gelu_tanh"}]
)


@gated_activation.peer("torch")
def _torch(torch: Any, gate: Any, value: Any, *, activation: str) -> Any:
    functions = torch.nn.functional
    if activation == "silu":
        return functions.silu(gate) * value
    return functions.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * value


part(gated_activation, "workloads")(lambda: [Workload((2048, 4096), 1.1), *on_cuda((8192, 14336))])
