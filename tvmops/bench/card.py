"""Finds the GPU to time, before any contender starts."""

from tvmops.errors import UnavailableError
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.cuda.gpu import Gpu


def find_card(operator: str) -> tuple[Gpu, int]:
    """Return the first GPU and its bytes of memory, if PyTorch can use it."""
    gpu = find_gpu(operator)
    try:
        import torch
    except ImportError:
        problem = "PyTorch is not installed"
    else:
        if torch.cuda.is_available():
            return gpu, torch.cuda.get_device_properties(0).total_memory
        problem = f"PyTorch {torch.__version__} cannot use {gpu.name}"
    raise UnavailableError(
        f"{operator}: the CUDA benchmark runs on PyTorch's tensors, but {problem}. Install a CUDA "
        "build of torch that suits the driver."
    )
