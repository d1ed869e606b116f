"""Results on the runtime's own device arrays, which need neither PyTorch nor CuPy."""

import numpy as np
import pytest

from tvmops import softmax_with_cross_entropy as DECLARED
from tvmops.check.compare import errors
from tvmops.check.on_gpu import OnGpu
from tvmops.check.samples import make_inputs

# Empty, narrow, a warp's worth, odd and on chip, beyond shared memory, and a class axis inside.
SHAPES = [
    ((0, 7), -1),
    ((300, 10), -1),
    ((33, 1003), -1),
    ((5, 50257), -1),
    ((2, 262147), -1),
    ((3, 19, 70), 1),
]


@pytest.fixture
def placed(op, gpu_or_none):
    return OnGpu(op, gpu_or_none) if gpu_or_none else op


def inputs_for(shape, dtype="float32", extra=None, axis=-1):
    return make_inputs(
        DECLARED, np.random.default_rng(0), shape, dtype, extra or {}, {"axis": axis}
    )


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_match_the_reference(placed, dtype, soft, shape, axis):
    inputs = inputs_for(shape, dtype, {"labels": dtype} if soft else {}, axis)
    shares = errors(placed, DECLARED, inputs, {"axis": axis, "label_smoothing": 0.1})
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("classes", [10, 1003, 50257])
@pytest.mark.parametrize("extra", [{}, {"weight": None}])
def test_a_bad_label_gives_nan_and_leaves_the_context_usable(op, gpu, extra, classes):
    placed, good = OnGpu(op, gpu), inputs_for((6, classes), extra=extra)
    bad = good | {"labels": good["labels"].copy()}
    bad["labels"][:4] = classes, -1, 2**40, -(2**62)
    loss, gradient = placed.value_and_grad(**bad, reduction="none")
    assert np.isnan(loss[:4]).all()
    assert np.isfinite(loss[4:]).all() and np.isfinite(gradient[4:]).all()
    assert np.isnan(placed(**bad))
    assert max(errors(placed, DECLARED, good, {}).values()) <= 1
