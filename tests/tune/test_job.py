"""`tvmops tune`, from the command to a call that uses its result."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from made_up_records import LEVEL, record
from processes import PACKAGE, children, is_running, wait_until

import tvmops
from tvmops.artifacts import logs
from tvmops.runtime.arrays import HOST
from tvmops.tune.job import beats_noise

WORDS = ("tune", "scale", "--shape", "5000", "--set", "factor=2", "--json")


def started(folder, *more):
    return subprocess.Popen(
        [sys.executable, "-m", "tvmops", *WORDS, "--log-dir", folder, *more],
        env=os.environ | {"PYTHONPATH": str(PACKAGE.parent), "TVMOPS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def logged(folder):
    return logs.read(logs.path_in(folder, LEVEL, "scale"))


@pytest.mark.thorough
def test_a_killed_job_resumes_through_two_servers_of_which_one_is_lost(
    tmp_path, cluster, monkeypatch
):
    with started(tmp_path, "--budget", "300") as job:
        wait_until(lambda: len(logged(tmp_path)) >= 3, 120)
        helpers = children(job.pid)
        job.kill()
    wait_until(lambda: not any(map(is_running, helpers)))
    before = len(logged(tmp_path))

    lost, _ = cluster.serve("both", 2)
    with started(tmp_path, "--budget", "35", "--tracker", cluster.address, "--key", "both") as job:
        wait_until(lambda: len(logged(tmp_path)) > before, 120)
        lost.process.kill()
        results = json.loads(job.communicate()[0])["results"]
    assert job.returncode == 0
    trials = [r for r in logged(tmp_path) if not r.final]
    assert len({(r.subject, r.settings) for r in trials}) == len(trials) > before + 1
    assert {r.status for r in trials} == {"ok"}
    assert sum(result["resumed"] for result in results) == before
    assert sum(result["measured"] for result in results) == len(trials) - before

    # Whether a candidate wins depends on the machine. Its kernel must serve a call either way.
    final = next(r for r in logged(tmp_path) if r.final and r.subject.variant.gradients)
    assert final.name in [result["record"] for result in results]
    winner = replace(final, won=True, date="2999-01-01T00:00:00+00:00")
    logs.append(logs.path_in(tmp_path, LEVEL, "scale"), [winner])
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", str(tmp_path))
    monkeypatch.setattr(tvmops.scale, "_plans", {})
    x = np.arange(4001, dtype=np.float32)
    assert tvmops.scale._plan(HOST, [x], (0,), {"factor": 2}).variant.tuning == winner.tuning
    y, d_x = tvmops.scale.value_and_grad(x, factor=2, upstream=x)
    assert (y == 2 * x).all() and (d_x == y).all()


def test_a_budget_too_short_for_a_result_says_so(tmp_path, command):
    status, _, errors = command(*WORDS, "--budget", "0.1", "--log-dir", tmp_path)
    assert status == 1 and "larger --budget" in errors and not logged(tmp_path)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (("--budget", "0"), 2, "over 0 seconds"),
        (("--budget", "nan"), 2, "over 0 seconds"),
        (("--key", "a"), 2, "without --tracker"),
        (("--target", "gpu"), 2, "must be cpu"),
        (("--shape", "0x5"), 2, "no elements"),
        (("--log-dir", os.devnull), 2, "cannot be written"),
    ],
)
def test_wrong_usage(command, words, status, message):
    found, _, errors = command(*WORDS, *words)
    assert found == status and message in errors


def test_a_winner_must_beat_the_noise():
    def wins(ratios):
        return beats_noise(record(times=(1.0,) * len(ratios), default_times=tuple(ratios)))

    rng = np.random.default_rng(0)
    assert wins(rng.normal(1.1, 0.05, 30))
    assert not wins([2.0] * 3) and not wins([1.01] * 60)
    assert not any(wins(rng.normal(1.0, 0.2, 30)) for _ in range(20))
