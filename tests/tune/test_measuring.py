"""Measuring on this machine."""

import os
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from processes import PACKAGE, children, is_running, wait_until
from stand_ins import stand_in, trials, work

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.check.samples import make_inputs
from tvmops.codegen import compilers, jobs, toolchain
from tvmops.runtime.cuda.gpu import EMULATED
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.variant import plain_variant
from tvmops.tune import measurer
from tvmops.tune.comparison import Comparison, Wrong
from tvmops.tune.runners import open_runner
from tvmops.tune.trials import Compiled, Work

TESTS = Path(__file__).parents[1]


def real_work(operator, level, folder, dtype="float32", **options):
    signature = operator._signature
    variant = plain_variant(signature, dtype, {}, options)
    job = jobs.Job(operator, replace(variant, gradients=(signature.leader.name,)), level)
    compilers.compile_all([job], folder)
    jobs.link(job.name, [job], folder, folder / "module")
    default = Compiled(job.symbol, job.served, (folder / "module").read_bytes())
    sample = make_inputs(operator, np.random.default_rng(0), (3, 40), dtype, {}, options)
    shapes = {name: (8, *array.shape[1:]) for name, array in sample.items()}
    return Work(signature, sample, shapes, options, default)


@pytest.fixture
def here():
    before = set(children(os.getpid()))
    with open_runner(None, None, None) as runner:
        yield runner
    assert set(children(os.getpid())) <= before


def test_each_failure_costs_only_its_candidate(here, monkeypatch):
    monkeypatch.setattr(measurer, "SPARE_SECONDS", 1)
    names = ["crashing", "slow", "hanging", "wrong", "right"]
    found = dict(trials(here, names))
    assert [found[name].status for name in names] == ["crashed", "ok", "timed out", "wrong", "ok"]
    assert "SIGSEGV" in found["crashing"].problem
    assert found["wrong"].problem.startswith("at full size, the result at [3999] is")
    slow = found["slow"]
    assert len(slow.times) == len(slow.default_times) >= 3
    assert min(slow.times) > 2e-3 > statistics.median(slow.default_times)
    assert here.host.target == runnable_levels()[0]
    assert slow.hardware == here.host.hardware


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("wrong_when_small", r"on the small sample, the result at \[0\]"),
        ("idle", "on the small sample"),
        ("overwriting", "it overwrote x"),
    ],
)
def test_wrong_candidates_are_found_after_a_right_one(name, problem):
    comparison = Comparison(work(), None)
    comparison.check(stand_in("right"))
    with pytest.raises(Wrong, match=problem):
        comparison.check(stand_in(name))


def test_the_deadline_is_kept_and_blames_nobody(here):
    trials(here, ["right"])
    start = time.monotonic()
    assert trials(here, ["hanging", "right"], within=0.5) == []
    assert time.monotonic() - start < 1.5


def test_a_default_that_crashes_is_an_error(here):
    with pytest.raises(tvmops.UnavailableError, match="default kernel ended with SIGSEGV"):
        list(here.measure(work("crashing"), [stand_in("right")], 0.01, time.monotonic() + 60))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_hanging_worker_ends_with_its_job(number):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from stand_ins import trials; from tvmops.tune.runners import open_runner\n"
        "with open_runner(None, None, 'cpu') as here:\n"
        "    trials(here, ['right']); print(flush=True); trials(here, ['hanging'], 30)"
    )
    environment = os.environ | {"PYTHONPATH": f"{PACKAGE.parent}{os.pathsep}{TESTS}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as job:
        job.stdout.readline()
        (worker,) = children(job.pid)
        time.sleep(0.3)
        job.send_signal(number)
    wait_until(lambda: not is_running(worker), 5)


def test_a_real_gradient_with_an_upstream_takes_the_time_asked(tmp_path):
    real = real_work(tvmops.softmax, runnable_levels()[0], tmp_path, "bfloat16")
    comparison, start = Comparison(real, None), time.monotonic()
    assert comparison.trial(real.default, 0.2).status == "ok"
    assert time.monotonic() - start > 0.1


@pytest.fixture(scope="module")
def cuda_work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    return real_work(tvmops.softmax_with_cross_entropy, EMULATED, folder, reduction="none")


def test_the_emulator_checks_cuda_candidates_but_gives_no_times(cuda_work):
    class Idle(Emulator):
        working = True

        def launch(self, *arguments):
            if self.working:
                super().launch(*arguments)

    gpu = Idle()
    comparison = Comparison(cuda_work, gpu)
    comparison.check(cuda_work.default)
    with pytest.raises(AssertionError, match="mean nothing"):
        comparison.trial(cuda_work.default, 0.01)
    gpu.working = False
    assert comparison.trial(cuda_work.default, 0.01).status == "wrong"


def test_a_gpu_is_timed_by_its_events(cuda_work, tmp_path, monkeypatch):
    source = TESTS / "runtime/cuda/mock_driver.c"
    command = [*toolchain.c_compiler(), "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(measurer, "find_gpu", lambda _: Emulator())
    with open_runner(None, None, "cuda") as runner:
        ((_, trial),) = runner.measure(cuda_work, [cuda_work.default], 0.02, float("inf"))
    assert set(trial.times + trial.default_times) == {0.25e-3}  # What the mock always reports.
