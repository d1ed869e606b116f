"""The command, with real worker processes but few peers and short turns."""

import json
import subprocess
import sys

import pytest
import typer

import tvmops
from tvmops.bench import contenders, measure
from tvmops.bench.contenders import Contender
from tvmops.bench.result import Result, duration
from tvmops.bench.task import Task
from tvmops.cli.bench import bench
from tvmops.compiler.declaration import Workload

OP = tvmops.softmax_with_cross_entropy
TWIN = Contender("twin", "ours:prepare")
MISSING = Contender("missing", "ours:prepare", "a_package_that_is_not_installed")
BROKEN = Contender("broken", "ours:no_such_function")


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 2)
    monkeypatch.setattr(measure, "TURN_SECONDS", 0.001)


def test_json_reports_times_ratios_and_absent_peers(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (TWIN, MISSING))
    bench(shapes=["6x7"], as_json=True)
    (result,) = json.loads(capsys.readouterr().out)["results"]
    seconds = result["seconds"]
    assert list(seconds) == ["tvmops", "twin", "copy"]
    assert result["speedup"] == seconds["twin"] / seconds["tvmops"]
    assert result["differences"] == {"twin": 0}
    assert result["absent"] == {"missing": "not installed"}


def test_a_peer_that_fails_is_shown_and_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (BROKEN,))
    with pytest.raises(typer.Exit) as exit:
        bench(shapes=["6x7"])
    assert exit.value.exit_code == 1
    assert "broken: failed: AttributeError" in capsys.readouterr().out


def test_a_disagreement_is_shown_and_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (TWIN,))
    monkeypatch.setattr(measure, "difference", lambda found, ours: 0.5)
    with pytest.raises(typer.Exit) as exit:
        bench(shapes=["6x7"])
    assert exit.value.exit_code == 1
    assert "twin DISAGREES" in capsys.readouterr().out


def test_the_full_report_fits_100_columns_and_is_drawn(monkeypatch, capsys, tmp_path):
    peers = dict.fromkeys((peer.name for peer in contenders.PEERS), 0.0)
    seconds = {"tvmops": 0.0123, **dict.fromkeys(peers, 0.0234), "copy": 0.0111}
    seconds["torch.compile THP"] = 0.02
    monkeypatch.setattr(measure, "measure", lambda _, t, __: Result(t.workload, seconds, peers, {}))
    bench(plot=tmp_path / "chart.png")
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 100
    assert "2x missed" in out and "1.5x met" in out and "1x torch met" in out
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_drawn_is_refused_before_timing(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "started", None)
    for path in (tmp_path / "chart.txt", tmp_path / "absent" / "chart.png"):
        with pytest.raises(tvmops.InvalidArgumentError, match="--plot"):
            bench(plot=path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(tvmops.UnavailableError, match="matplotlib"):
        bench(plot=tmp_path / "chart.png")


def test_no_process_imports_tvm_for_a_bundle(bundle_folder, tmp_path):
    (tmp_path / "tvm.py").write_text("open(__file__ + '.imported', 'w').close()")
    program = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from tvmops.bench import contenders
from tvmops.cli.bench import bench
assert not {"torch", "jax", "matplotlib"} & sys.modules.keys()
contenders.PEERS = (contenders.PEERS[0], contenders.STOCK)
bench(bundle=pathlib.Path(sys.argv[2]), shapes=["6x7"])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path, bundle_folder], check=True)
    assert not (tmp_path / "tvm.py.imported").exists()


def test_an_error_of_ours_keeps_its_type():
    with (
        measure.started([contenders.OURS], 1) as workers,
        pytest.raises(tvmops.InvalidArgumentError, match="axis"),
    ):
        measure.measure(workers, Task(OP, Workload((6, 7), options={"axis": 2}), 1), print)


def test_an_interrupt_leaves_no_process():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), measure.started([contenders.OURS, TWIN], 1) as workers:
        measure.measure(workers, Task(OP, Workload((6, 7)), 1), interrupt)
    assert all(worker._process.returncode is not None for worker in workers)


def test_a_crashed_worker_is_an_error_and_leaves_no_process():
    with (
        pytest.raises(tvmops.UnavailableError, match="twin"),
        measure.started([contenders.OURS, TWIN], 1) as workers,
    ):
        measure.measure(workers, Task(OP, Workload((6, 7)), 1), workers[1]._process.kill)
    assert all(worker._process.returncode is not None for worker in workers)


def test_durations_have_three_digits():
    times = (1.234e-5, 9.996e-4, 0.25, 2.0)
    assert list(map(duration, times)) == ["12.3 us", "1.00 ms", "250 ms", "2.00 s"]
