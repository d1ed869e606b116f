"""Fast, checked loss kernels, declared once in TVM tensor expressions."""

from tvmops.errors import (
    CorruptFileError,
    Error,
    GradientError,
    InvalidArgumentError,
    UnavailableError,
    UnsupportedError,
)
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.bundle import load
from tvmops.runtime.threads import get_num_threads, set_num_threads
from tvmops.version import VERSION as __version__

__all__ = [
    "CorruptFileError",
    "Error",
    "GradientError",
    "InvalidArgumentError",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
    "get_num_threads",
    "load",
    "set_num_threads",
    "softmax_with_cross_entropy",
]
