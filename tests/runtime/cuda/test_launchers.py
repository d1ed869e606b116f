"""The native launcher against the launches' data, which modules without one are run from."""

import io
import zipfile

import numpy as np
import pytest

import tvmops
from tvmops.artifacts import bundles
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.frontend import bundling
from tvmops.runtime.cuda.kernel import LAUNCHER
from tvmops.runtime.cuda.launches import Description


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    planned = bundling.plan([tvmops.softmax], ["cuda"], ["float32"])
    jobs = [type(job)(job.operator, job.variant, Emulator.target) for job in planned]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundles.nvcc, "release", lambda: "none")
        bundles.build(jobs, folder := tmp_path_factory.mktemp("launchers"))
    return folder


def launches_and_gradient(bundle, x):
    class Recording(Emulator):
        def launch(self, kernel, *rest):
            grids.append((kernel[1].__name__, *rest[:4], len(rest[4])))
            super().launch(kernel, *rest)

    grids = []
    _, gradient = OnGpu(bundle.softmax, Recording()).value_and_grad(x, upstream=x)
    return grids, gradient.tobytes()


@pytest.mark.parametrize("launcher", [None, b"for another processor"])
@pytest.mark.parametrize("shape", [(9, 33), (1, 70001)])
def test_a_module_with_no_launcher_for_this_host_runs_alike(folder, monkeypatch, launcher, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(Description, "for_sizes", lambda *_: pytest.fail("Python did the launches"))
        expected = launches_and_gradient(tvmops.load(folder), x)

    other, changed = tvmops.load(folder), io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(other._cuda[Emulator.target])) as old,
        zipfile.ZipFile(changed, "w") as new,
    ):
        for name in old.namelist():
            if data := launcher if name == LAUNCHER else old.read(name) or b"none":
                new.writestr(name, data)
    other._cuda[Emulator.target] = changed.getvalue()
    assert expected[0] and launches_and_gradient(other, x) == expected
