"""What no machine has the memory for is a MemoryError, after which calls work as before."""

import numpy as np
import pytest
from tvm import te

import tvmops

TOO_MANY = 2**56  # More bytes than a processor can address.


@tvmops.operator(x="n")
def repeated(x, *, times=1):
    return te.compute((times, x.shape[0]), lambda _, i: x[i])


@tvmops.operator(x="n")
def with_a_long_stage(x, *, length=1):
    i, k = te.reduce_axis((0, x.shape[0])), te.reduce_axis((0, length))
    stage = te.compute((length,), lambda place: te.sum(x[i] * place, axis=i))
    return te.compute(x.shape, lambda j: te.sum(stage[k] * x[j], axis=k))


def test_a_result():
    for call in repeated, repeated.value_and_grad, repeated.vjp:
        with pytest.raises(MemoryError):
            call(np.ones(2), times=TOO_MANY)
    assert repeated(np.ones(2), times=3).tolist() == [[1, 1]] * 3


def test_a_copy_of_an_input_or_a_gradient():
    x = np.broadcast_to(np.float32(1), TOO_MANY)
    for call in tvmops.scale, tvmops.scale.value_and_grad, tvmops.scale.vjp:
        with pytest.raises(MemoryError):
            call(x, factor=2)
    assert tvmops.scale(x[:2], factor=2).tolist() == [2, 2]


@pytest.mark.parametrize("length", [TOO_MANY, 2**60, 2**62])  # The later sizes overflow.
def test_a_kernels_working_space(length):
    with pytest.raises(MemoryError, match="working space"):
        with_a_long_stage(np.ones(2), length=length)
    assert with_a_long_stage(np.ones(2), length=3).tolist() == [6, 6]


def test_a_result_of_more_bytes_than_numpy_counts():
    with pytest.raises(MemoryError, match=rf"float64 result of shape \({2**62}, 2\)\.$"):
        repeated(np.ones(2), times=2**62)
