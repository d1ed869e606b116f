"""A fork at the worst moment: while another thread makes a first call."""

import pytest
from processes import NO_TORCH, run_python

# The other thread stops inside the function named by WHERE, until the fork has had its chance.
# The child then makes the same call, and both must end with the right result.
FORK = """
    import os, signal, sys, threading, time
    import numpy as np, tvmops

    def pause_inside(frame, event, _):
        if f"{frame.f_code.co_filename}:{frame.f_code.co_name}".endswith(WHERE):
            sys.settrace(None)
            inside.set()
            time.sleep(0.5)

    def call(x):
        return tvmops.transform(lambda a: a + a, x)

    def first_call():
        sys.settrace(pause_inside)
        results.append(call(x))

    x, results, inside = np.arange(5.0), [], threading.Event()
    (other := threading.Thread(target=first_call)).start()
    assert inside.wait(200), "the place was not reached"
    if (child := os.fork()) == 0:
        signal.alarm(100)
        sys.exit(int((call(x) != 2 * x).any() or (call(x.astype("f")) != 2 * x).any()))
    other.join()
    assert os.waitpid(child, 0)[1] == 0
    assert (results[0] == 2 * x).all()
"""
MOMENTS = {
    "importing TVM": "tvm/te/__init__.py:<module>",
    "holding LLVM's lock": "codegen.py:machine_code",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_both_sides_of_the_fork_get_right_results(moment, tmp_path):
    run_python(NO_TORCH, f"WHERE = {MOMENTS[moment]!r}", FORK, TVMOPS_CACHE_DIR=tmp_path)
