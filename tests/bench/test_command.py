"""The command, with real worker processes but few peers and short turns."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import tvmops
from tvmops.bench import contenders, measure
from tvmops.bench.contenders import Contender
from tvmops.bench.result import Result, duration
from tvmops.bench.task import Task
from tvmops.cli.bench import bench
from tvmops.cli.build import build
from tvmops.frontend.workload import Workload
from tvmops.ops import BUILT_IN

OP = tvmops.softmax_with_cross_entropy
LOSS = [OP.__name__]
TWIN = Contender("twin", "ours:prepare")
MISSING = Contender("missing", "ours:prepare", "a_package_that_is_not_installed")
BROKEN = Contender("broken", "ours:no_such_function")


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 2)
    monkeypatch.setattr(measure, "TURN_SECONDS", 0.001)


def test_json_reports_times_ratios_and_absent_peers(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (TWIN, MISSING))
    bench(LOSS, shapes=["6x7"], as_json=True)
    (result,) = json.loads(capsys.readouterr().out)["results"]
    seconds = result["seconds"]
    assert list(seconds) == ["tvmops", "twin", "copy"]
    assert result["speedup"] == seconds["twin"] / seconds["tvmops"]
    assert result["differences"] == {"twin": 0}
    assert result["absent"] == {"missing": "not installed"}


def test_no_column_is_empty(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (MISSING,))
    bench(LOSS, shapes=["128x10"])  # Its target is over a peer that does not run.
    tables, _, notes = capsys.readouterr().out.partition("missing: not installed")
    assert "-" not in tables.split() and "128x10" in tables and "tvmops" in tables
    for heading in "missing", "fastest peer", "speed-up", "memory", "target", "THP":
        assert heading not in tables + notes


def test_numpy_is_timed_on_the_plain_call_that_also_forward_adds(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", [p for p in contenders.PEERS if p.form == "numpy"])
    source = Path(__file__).parents[2] / "examples/causal_attention.py"
    bench([f"{source}:causal_attention"], shapes=["2x9x8"], also_forward=True, as_json=True)
    whole, forward = json.loads(capsys.readouterr().out)["results"]
    assert (whole["wrt"], list(whole["absent"])) == (["q", "k", "v"], ["NumPy"])
    assert (forward["wrt"], forward["fastest_peer"]) == ([], "NumPy")


def test_also_forward_repeats_no_workload(monkeypatch, capsys):
    def untimed(workers, task, advance):
        return Result(task.operator.__name__, task.workload, {"tvmops": 1.0}, {}, {})

    monkeypatch.setattr(measure, "started", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(measure, "measure", untimed)
    bench(LOSS, also_forward=True, as_json=True)
    results = json.loads(capsys.readouterr().out)["results"]
    calls = [json.dumps(result | {"goals": None}) for result in results]
    assert len(set(calls)) == len(calls) == 2 * sum(result["gradient"] for result in results)


def test_a_peer_that_fails_is_shown_and_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (BROKEN,))
    with pytest.raises(typer.Exit) as exit:
        bench(LOSS, shapes=["6x7"])
    assert exit.value.exit_code == 1
    assert "broken: failed: AttributeError" in capsys.readouterr().out


def test_a_disagreement_is_shown_and_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "PEERS", (TWIN,))
    monkeypatch.setattr(measure, "difference", lambda *_: 0.5)
    with pytest.raises(typer.Exit) as exit:
        bench(LOSS, shapes=["6x7"])
    assert exit.value.exit_code == 1
    assert "twin DISAGREES" in capsys.readouterr().out


def test_the_full_report_fits_100_columns_and_is_drawn(monkeypatch, capsys, tmp_path):
    def made_up(workers, task, advance):
        peers = dict.fromkeys((peer.name for peer in contenders.lineup(task)[1:-1]), 0.0)
        seconds = {"tvmops": 0.0123, **dict.fromkeys(peers, 0.0234), "copy": 0.009}
        seconds["torch.compile THP"] = 0.02
        return Result(task.operator.__name__, task.workload, seconds, peers, {}, extra_memory=0.01)

    monkeypatch.setattr(measure, "started", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(measure, "measure", made_up)
    bench(plot=tmp_path / "chart.png")
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 100
    assert "2x missed" in out and "1.5x met" in out and "1x torch met" in out
    assert "<=1.3x copy missed" in out and " 1% " in out and out.count("speed-up:") == 1
    assert all(f" {name} " in out for name in BUILT_IN)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_drawn_is_refused_before_timing(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "started", None)
    for path in (tmp_path / "chart.txt", tmp_path / "absent" / "chart.png"):
        with pytest.raises(tvmops.InvalidArgumentError, match="--plot"):
            bench(plot=path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(tvmops.UnavailableError, match="matplotlib"):
        bench(plot=tmp_path / "chart.png")


def test_no_process_imports_tvm_for_a_bundle(library_folder, tmp_path):
    (tmp_path / "tvm.py").write_text("open(__file__ + '.imported', 'w').close()")
    program = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from tvmops.bench import contenders
from tvmops.cli.bench import bench
assert not {"torch", "jax", "matplotlib"} & sys.modules.keys()
contenders.PEERS = (contenders.PEERS[0], contenders.STOCK)
bench(["cross_entropy_from_probs", "prelu"], bundle=pathlib.Path(sys.argv[2]), shapes=["6x7"])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path, library_folder], check=True)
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


def test_a_users_operator_needs_a_shape_and_meets_only_the_copy(capsys, tmp_path):
    (tmp_path / "mine.py").write_text("""
import tvmops
from tvm import te

@tvmops.operator(ids="int *rows", table="words width")
def lookup(ids, table, *, gain: float):
    return te.compute((ids.shape[0], table.shape[1]), lambda r, c: gain * table[ids[r], c])
""")
    names = [f"{tmp_path}/mine.py:lookup"]
    with pytest.raises(tvmops.InvalidArgumentError, match=r"lookup: .*ids with --shape"):
        bench(names)
    with pytest.raises(tvmops.InvalidArgumentError, match="--set gain=VALUE"):
        bench(names, shapes=["6"])
    bench(names, shapes=["rows=6,words=2,width=4"], sets=["gain=2"])
    out = capsys.readouterr().out
    assert "words=2" in out and "@op.peer" in out and "torch" not in out


def test_flags_go_to_the_operators_that_they_fit(monkeypatch, capsys):
    def untimed(workers, task, advance):
        return Result(task.operator.__name__, task.workload, {"tvmops": 1.0}, {}, {})

    monkeypatch.setattr(measure, "started", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(measure, "measure", untimed)
    names = ["softmax", "label_smooth", "clip", "scale"]
    flags = {"sets": ["axis=0", "low=-2"], "withs": ["prior"], "as_json": True}
    bench(names, shapes=["rows=6,classes=7"], **flags)
    out, errors = capsys.readouterr()
    assert [(r["shape"], r["options"], r["extra"]) for r in json.loads(out)["results"]] == [
        ([7, 6], {"axis": 0}, {}),
        ([6, 7], {}, {"prior": None}),
    ]
    assert "clip: no --shape fits" in errors
    bench(["clip"], shapes=["6x7"], sets=["low=0"], as_json=True)
    assert json.loads(capsys.readouterr().out)["results"][0]["options"] == {"low": 0, "high": 1}
    for flag, text in {"sets": "size=1", "withs": "mask", "shapes": "depth=3"}.items():
        with pytest.raises(tvmops.InvalidArgumentError, match=text.partition("=")[0]):
            bench(names, **{flag: [text]})
    with pytest.raises(tvmops.InvalidArgumentError, match="epsilon"):
        bench(names, sets=["epsilon=2"])


def test_a_bundles_operator_is_timed_without_its_source_or_tvm(monkeypatch, tmp_path):
    source, folder = Path(__file__).parents[2] / "examples/focal_loss.py", tmp_path / "bundle"
    build(names=[f"{source}:focal_loss"], output=folder, targets=["native"], dtypes=["float32"])
    (tmp_path / "tvm.py").write_text("open(__file__ + '.imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)  # The workers get this path.
    task = Task(tvmops.load(folder).focal_loss, Workload((60, 2)), 1, folder)
    with measure.started(contenders.lineup(task), 1) as workers:
        result = measure.measure(workers, task, lambda: None)
    assert (list(result.seconds), result.workload.wrt) == (["tvmops", "copy"], ("logits",))
    assert not (tmp_path / "tvm.py.imported").exists()
