"""Makes a Hugging Face model train on tvmops' kernels."""

from importlib.util import find_spec

from tvmops.errors import MissingPackageError

if not (find_spec("torch") and find_spec("transformers")):
    raise MissingPackageError(
        "tvmops.transformers: it needs PyTorch, and transformers 5 or later, but one is not "
        "installed."
    )

from tvmops.integrations.transformers.patching import patch
from tvmops.integrations.transformers.report import Report

__all__ = ["Report", "patch"]
