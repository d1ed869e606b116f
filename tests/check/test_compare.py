import numpy as np
import pytest

from tvmops.check.compare import share_of_limit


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
