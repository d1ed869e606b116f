import numpy as np
import pytest

import tvmops
from tvmops.bench.agreement import TOLERANCE, difference
from tvmops.bench.task import Task
from tvmops.compiler.workload import Workload

OP = tvmops.softmax_with_cross_entropy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_gradient_is_caught_though_its_entries_are_tiny(dtype):
    loss, gradient = ours = OP.value_and_grad(
        **Task(OP, Workload((64, 5000), dtype=dtype), 1).inputs()
    )
    assert difference(ours, ours) == 0
    with_nan = gradient.copy()
    with_nan[-1, -1] = np.nan
    only_labels, only_softmax = np.minimum(gradient, 0), np.maximum(gradient, 0)
    for wrong in (0 * gradient, 1.2 * gradient, only_labels, only_softmax, with_nan, gradient[1:]):
        assert difference([loss, wrong], ours) > TOLERANCE[dtype]
    assert difference([1.5 * loss, gradient], ours) > TOLERANCE[dtype]


def test_results_that_are_all_zero_agree():
    assert difference([np.zeros(3)], [np.zeros(3)]) == 0
