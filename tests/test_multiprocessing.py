"""Calls in the workers of `multiprocessing`, however they are started."""

import multiprocessing

import pytest
from processes import run_python

# A worker that is not forked must be able to import the function that it is sent.
SCRIPT = """
import multiprocessing
import numpy as np, tvmops

def doubled(operator, x):
    tvmops.set_num_threads(2)
    y, d_x = operator.value_and_grad(x, factor=2, upstream=x)
    return bool((y == 2 * x).all() and (d_x == y).all())

def run(method, bundle):
    bundled = tvmops.load(bundle).scale
    x = np.arange(1 << 20, dtype=np.float32)
    assert doubled(bundled, x)  # The parent's pool of threads now exists.
    # The workers get operators by pickle, and both compile the built-in one.
    work = [(tvmops.scale, x), (tvmops.scale, -x), (bundled, x)]
    with multiprocessing.get_context(method).Pool(2) as pool:
        print(pool.starmap_async(doubled, work, 1).get(200), doubled(tvmops.scale, x))
"""


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_compile_and_call_after_the_parent_has_called(method, library_folder, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    found = f"import sys; sys.path.append({str(tmp_path)!r})"
    call = f"import job; job.run({method!r}, {str(library_folder)!r})"
    assert run_python(found, call, TVMOPS_CACHE_DIR=tmp_path / "cache") == "[True, True, True] True"
