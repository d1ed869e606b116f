"""Fast, checked kernels and gradients from formulas in TVM tensor expressions."""

from tvmops.check.gradients.run import check_grad
from tvmops.check.run import check_operator
from tvmops.errors import (
    CorruptFileError,
    Error,
    GradientError,
    InvalidArgumentError,
    UnavailableError,
    UnsupportedError,
)
from tvmops.frontend.declaration import operator
from tvmops.frontend.parameters import Static
from tvmops.frontend.transform import transform
from tvmops.integrations.cupy import CuPy as _CuPy
from tvmops.integrations.jax.library import Jax as _Jax
from tvmops.integrations.torch.library import PyTorch as _PyTorch
from tvmops.ops import _products
from tvmops.ops.attention import attention
from tvmops.ops.clip import clip
from tvmops.ops.cross_entropy_from_probs import cross_entropy_from_probs
from tvmops.ops.gated_activation import gated_activation
from tvmops.ops.label_smooth import label_smooth
from tvmops.ops.linear_distillation import linear_distillation
from tvmops.ops.linear_log_probs import linear_log_probs
from tvmops.ops.log_softmax import log_softmax
from tvmops.ops.prelu import prelu
from tvmops.ops.rms_norm import rms_norm
from tvmops.ops.rope import rope
from tvmops.ops.scale import scale
from tvmops.ops.softmax import softmax
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.bundle import load
from tvmops.runtime.libraries import register as _register
from tvmops.runtime.linear.operator import linear_of as _linear_of
from tvmops.runtime.threads import get_num_threads, set_num_threads
from tvmops.version import VERSION as __version__

_register(_PyTorch(), _CuPy(), _Jax())
linear_cross_entropy = _linear_of(softmax_with_cross_entropy)
linear_cross_entropy._kernels = _products.KERNELS

__all__ = [
    "CorruptFileError",
    "Error",
    "GradientError",
    "InvalidArgumentError",
    "Static",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
    "attention",
    "check_grad",
    "check_operator",
    "clip",
    "cross_entropy_from_probs",
    "gated_activation",
    "get_num_threads",
    "label_smooth",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_log_probs",
    "load",
    "log_softmax",
    "operator",
    "prelu",
    "rms_norm",
    "rope",
    "scale",
    "set_num_threads",
    "softmax",
    "softmax_with_cross_entropy",
    "transform",
]


def __getattr__(name: str) -> object:
    if name in ("te", "torch", "transformers"):  # Each imports a large library, so it waits.
        import importlib

        from tvmops.errors import MissingNameError

        try:
            return importlib.import_module(f"tvmops.{name}")
        except UnavailableError as error:
            raise MissingNameError(str(error)) from None
    raise AttributeError(f"module 'tvmops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [
        *__all__,
        *(name for name in globals() if name.startswith("__") and name not in __all__),
    ]
