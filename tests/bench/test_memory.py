import sys

import numpy as np
import pytest

from tvmops.bench.memory import SMALLEST_INPUT, extra_share
from tvmops.bench.task import Call


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("temporaries", [0, 2])
def test_memory_that_is_freed_within_the_call_is_counted(temporaries):
    x = np.ones(SMALLEST_INPUT, np.uint8)

    def run():
        held = [x.copy() for _ in range(temporaries)]
        return (x + len(held),)

    run()
    assert extra_share(Call(run, input_bytes=x.nbytes)) == pytest.approx(temporaries, abs=0.3)


def test_a_small_input_is_not_measured():
    assert extra_share(Call(tuple, input_bytes=SMALLEST_INPUT - 1)) is None
