"""The GPU kit's benchmark of tiles, its candidates and its tests, with no GPU."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tvmops
from tvmops.artifacts import logs
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.codegen.compilers import Compilers
from tvmops.schedules.knobs import CUDA, problem
from tvmops.tune.runners import ThisMachine

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
import prebuilt  # noqa: E402
import tensor_cores  # noqa: E402
import twins  # noqa: E402
from tile_work import WORK  # noqa: E402


def shrunk(entry, **changes):
    def small(sizes):
        return tuple(min(size, 24) for size in sizes)

    others = {axis: small(sizes) for axis, sizes in entry.work.others.items()}
    work = replace(
        entry.work, shape=small(entry.work.shape), others=others, device="cpu", **changes
    )
    return replace(entry, work=work)


def quick(*names):
    return [pytest.param(name, marks=[pytest.mark.thorough] * (name not in names)) for name in WORK]


@pytest.mark.parametrize("name", quick("product"))
def test_each_peer_agrees_on_the_cpu(name, monkeypatch):
    """FlexAttention has no backward pass there."""
    monkeypatch.setattr(twins, "TURN", 0)
    entry = WORK[name]
    entry = shrunk(
        entry, dtype="float32", gradient=entry.work.gradient and "FlexAttention" not in entry.peers
    )
    tensor_cores.measure(run := twins.Run(), name, entry)
    (row,) = run.rows
    assert row["sound"] and row["differences"].keys() == entry.peers.keys(), row


def test_a_peer_that_disagrees_fails_the_run_and_one_that_cannot_run_does_not(monkeypatch, capsys):
    monkeypatch.setattr(twins, "TURN", 0)
    entry = shrunk(WORK["float32"])
    for peer, status in (lambda a, b: a @ b + 1, 1), (lambda a, b: a.missing, 0):
        (run := twins.Run()).compare(
            "row", entry.operator, entry.inputs(), {"peer": peer}, gradient=False
        )
        with pytest.raises(SystemExit) as ended:
            run.end()
        assert ended.value.code == status
        assert ("DISAGREES" if status else "peer failed") in capsys.readouterr().out


def test_the_candidates_are_settings_that_a_log_may_hold():
    settings = [
        {f"{e.rule}.{k}": v for k, v in own.items()} for e in WORK.values() for own in e.candidates
    ]
    assert settings and not any(problem(CUDA, each) for each in settings)


def test_prebuilt_candidates_leave_a_tuning_log(tmp_path, monkeypatch):
    monkeypatch.setattr(prebuilt, "SECONDS_EACH", 8)
    monkeypatch.setattr("tvmops.tune.job.FINAL_SECONDS", (1, 1))
    entry = replace(
        shrunk(WORK["float32"]), rule="product", candidates=({"depth": 128}, {"rows": 256})
    )
    runner = ThisMachine("cpu")
    with Compilers() as compilers:
        prebuilt.build_candidates("small", entry, runner.host.target, tmp_path, compilers)
    try:
        assert prebuilt.tune("small", entry, tmp_path, tmp_path / "logs", runner)
    finally:
        runner.close()
    records = logs.read(logs.path_in(tmp_path / "logs", runner.host.target, "product"))
    assert [(record.status, record.final) for record in records] == [("ok", False)] * 2 + [
        ("ok", True)
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_the_gpu_s_tests_of_tiles_pass_under_emulation(dtype):
    tests, attention = (
        runpy.run_path(str(ROOT / "tests/gpu/test_tiles.py")),
        OnGpu(tvmops.attention, Emulator()),
    )
    for shape in tests["SHAPES"]:
        tests["test_results_match_the_cpu_s_and_repeat_to_the_bit"](attention, tvmops, dtype, shape)
    tests["test_nothing_under_a_mask_changes_a_bit"](attention, dtype)
