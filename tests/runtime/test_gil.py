import threading

import numpy as np

import tvmops


def test_python_runs_while_a_kernel_does():
    """Only then can it see a gradient of which a part is written."""
    x = np.ones(1 << 23, np.float32)

    def seen_half_written():
        out, seen = np.zeros_like(x), False
        options = {"factor": 2, "out": out}
        call = threading.Thread(target=tvmops.scale.value_and_grad, args=[x], kwargs=options)
        call.start()
        while call.is_alive() and not seen:
            seen = out[0] != 0 and out[-1] == 0
        call.join()
        assert (out == 2).all()
        return seen

    assert any(seen_half_written() for _ in range(200))
