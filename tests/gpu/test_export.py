"""An export's C entries on a GPU. TVMOPS_TEST_EXPORT names one of the loss, or else it is built."""

import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_double, c_int64, c_void_p

import numpy as np
import pytest

from tvmops.runtime.cuda.backends import DeviceArray
from tvmops.runtime.dlpack import tensor_in

NAME = "softmax_with_cross_entropy"
SHAPES = [(5, 7), (40, 1003), (2, 70001)]


@pytest.fixture(scope="session")
def library(gpu, tmp_path_factory):
    if not (path := os.environ.get("TVMOPS_TEST_EXPORT")):
        path = str(tmp_path_factory.mktemp("export") / "loss.so")
        words = "export", NAME, "-o", path, "--target", gpu.target, "--dtype", "float32"
        subprocess.run([sys.executable, "-m", "tvmops", *words], check=True)
    library = ctypes.CDLL(path)
    library.tvmops_last_error.restype = ctypes.c_char_p
    return library


def call(library, suffix, inputs, outputs):
    """Call with a mean, label smoothing and no prior. Return the error, if there is one."""
    # PyTorch takes -1 to mean that it need not order its streams.
    capsules = [None if a is None else a.__dlpack__(stream=-1) for a in (*inputs, None, *outputs)]
    tensors = [capsule and byref(tensor_in(capsule)[0]) for capsule in capsules]
    options = c_double(0.25), c_int64(-100), b"mean", c_int64(-1), c_double(0), None
    status = library[f"tvmops_{NAME}{suffix}"](*tensors[:4], *options, *tensors[4:])
    return library.tvmops_last_error().decode() if status else None


def case(op, shape):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=shape).astype("f"), rng.uniform(1, 2, shape[1]).astype("f")
    y, upstream = rng.integers(shape[1], size=shape[0]), np.array(0.75, "f")
    expected = op.value_and_grad(x, y, weight=weight, label_smoothing=0.25, upstream=upstream)
    return (x, y, weight), upstream, expected


@pytest.mark.parametrize("shape", SHAPES)
def test_results_match_the_cpu_s(library, gpu, op, shape):
    arrays, upstream, expected = case(op, shape)
    *inputs, upstream = (DeviceArray.upload(gpu, array) for array in (*arrays, upstream))
    loss, gradient = (DeviceArray(gpu, own, np.dtype("f")) for own in ((), shape))
    assert not call(library, "", inputs, [loss])
    assert not call(library, "_grad", inputs, [upstream, gradient, None])
    np.testing.assert_allclose(loss.download(), expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient.download(), expected[1], rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_captured_call_replays_with_its_own_workspace(library, torch, op, shape):
    arrays, upstream, expected = case(op, shape)
    *inputs, upstream = (torch.tensor(array, device="cuda") for array in (*arrays, upstream))
    gradient, other, graph = *torch.zeros(2, *shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        library.tvmops_set_stream(c_void_p(torch.cuda.current_stream().cuda_stream))
        problem = call(library, "_grad", inputs, [upstream, gradient, None])
    library.tvmops_set_stream(None)
    assert not problem and not gradient.any()
    for _ in range(2):
        assert not call(library, "_grad", inputs, [None, other, None])
        graph.replay()
        np.testing.assert_allclose(gradient.cpu(), expected[1], rtol=1e-4, atol=1e-8)
        gradient.zero_()
