import numpy as np
import pytest

from tvmops import softmax_with_cross_entropy as loss
from tvmops.check import suite
from tvmops.check.compare import share_of_limit


class Spoiled:
    """The real operator, with a fault put into its fused results."""

    def __init__(self, spoil):
        self.spoil = spoil

    def __call__(self, **arguments):
        return loss(**arguments)

    def value_and_grad(self, **arguments):
        value, (gradient,) = loss.value_and_grad(**arguments)
        value, gradient = self.spoil(value, gradient)
        return value, (gradient,)


FAULTS = {
    "loss off by 3e-5": lambda value, gradient: (value * np.float32(1 + 3e-5), gradient),
    "gradient off by 1e-4": lambda value, gradient: (value, gradient * np.float32(1 + 1e-4)),
    "tiny entries lost": lambda value, gradient: (value, gradient * (abs(gradient) > 1e-12)),
    "NaN": lambda value, gradient: (value, np.where(gradient < 0, np.nan, gradient)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_fault_fails_the_check(fault):
    assert not suite.run(Spoiled(FAULTS[fault]), loss, suite.Group("float32", {}), 0).passed


def test_the_same_harness_passes_without_a_fault():
    assert suite.run(Spoiled(lambda *both: both), loss, suite.Group("float32", {}), 0).passed


@pytest.mark.parametrize(
    ("found", "exact", "share"),
    [
        (np.nan, np.nan, 0),
        (np.inf, np.inf, 0),
        (np.inf, -np.inf, np.inf),
        (0.0, np.nan, np.inf),
        (np.nan, 0.0, np.inf),
        (1.0, 1.5, 2),
        ([1.0], 1.0, np.inf),
    ],
)
def test_share_of_limit(found, exact, share):
    assert share_of_limit(found, exact, 0.25) == share
