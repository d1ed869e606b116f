import sys

import pytest
from processes import run_python

from tvmops.bench.memory import SMALLEST_INPUT, extra_share
from tvmops.bench.task import TimedCall


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("temporaries", [0, 2])
def test_memory_that_is_freed_within_the_call_is_counted(temporaries):
    """It needs a process of its own, as in the benchmark. What earlier tests left would count."""
    share = run_python(f"""
        import numpy as np
        from tvmops.bench.memory import SMALLEST_INPUT, extra_share
        from tvmops.bench.task import TimedCall

        x = np.ones(SMALLEST_INPUT, np.uint8)

        def run():
            held = [x.copy() for _ in range({temporaries})]
            return (x + len(held),)

        run()
        print(extra_share(TimedCall(run, input_bytes=x.nbytes)))
    """)
    assert float(share) == pytest.approx(temporaries, abs=0.3)


def test_a_small_input_is_not_measured():
    assert extra_share(TimedCall(tuple, input_bytes=SMALLEST_INPUT - 1)) is None
