import numpy as np
import pytest

from tvmops import softmax_with_cross_entropy as loss


@pytest.mark.parametrize("labels", [[0], [[1.0, 0.0]]])
def test_an_infinite_weight_on_an_absent_class_has_no_effect(labels):
    value, gradient = loss.value_and_grad(np.zeros((1, 2)), labels, weight=[1.0, np.inf])
    assert value == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, [[-0.5, 0.5]])


@pytest.mark.parametrize(
    ("weight", "expected"), [(1e27, np.log(2)), (1e36, np.nan), (1e38, np.nan)]
)
def test_a_huge_total_weight_never_passes_for_a_loss_of_zero(weight, expected):
    value = loss(np.zeros((200, 2), np.float32), [0] * 200, weight=[weight, weight])
    assert value == pytest.approx(expected, nan_ok=True)
