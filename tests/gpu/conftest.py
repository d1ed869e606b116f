"""Tests that need a GPU. The folder stands alone, since the GPU kit runs it without TVM.

TVMOPS_TEST_BUNDLE names a bundle to test. Without it, kernels compile on first use.
TVMOPS_TEST_DEVICE=cuda makes a missing GPU a failure rather than a skip, and
TVMOPS_TEST_DEVICE=cpu runs the tests that can do so on the CPU's kernels.
"""

import os

import pytest

import tvmops
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import GpuError

DEVICE = os.environ.get("TVMOPS_TEST_DEVICE")


@pytest.fixture(scope="session")
def gpu():
    if DEVICE == "cpu":
        pytest.skip("needs a GPU, and TVMOPS_TEST_DEVICE is cpu")
    try:
        return driver.gpu(0)
    except GpuError as error:
        reason = f"needs a GPU: {error}"
    if DEVICE == "cuda":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def gpu_or_none(request):
    return None if DEVICE == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(scope="session")
def kernels():
    folder = os.environ.get("TVMOPS_TEST_BUNDLE")
    return tvmops.load(folder) if folder else tvmops


@pytest.fixture(scope="session")
def op(kernels):
    return kernels.softmax_with_cross_entropy


@pytest.fixture(scope="session")
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture(scope="session")
def cupy(gpu):
    return pytest.importorskip("cupy")
