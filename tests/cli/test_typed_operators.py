"""The commands and bundles, for operators with several results, masks and static options."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import typed_operators
from declaring import assert_close, normal
from old_files import sealed
from typed_operators import add_and_sum, exact, momentum, pooled, spelled, spelling

import tvmops
from tvmops import te
from tvmops.artifacts import bundles, records
from tvmops.bench import jax_peer, ours, torch_peer
from tvmops.bench.agreement import TOLERANCE, difference
from tvmops.bench.task import Task
from tvmops.check import tuned
from tvmops.check.case import CaseGroup
from tvmops.check.suite import Suite
from tvmops.cli.build import build
from tvmops.codegen.compilers import Compilers
from tvmops.frontend.workload import Workload
from tvmops.runtime import manifest
from tvmops.runtime.arrays import HOST
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.threads import usable_cores
from tvmops.tune.comparison import Comparison
from tvmops.tune.subjects import call_of
from tvmops.tune.trials import Compiled, Work

FILE = typed_operators.__file__
X, KEEP = normal(4, 14), np.array([True, False, True, True])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    names = [f"{FILE}:{name}" for name in ("add_and_sum", "picked", "pooled", "spelled")]
    sets = ["any=(1,)", "any=(1.0,)", "taps=(3,4,5)"]
    build(folder, names, ["native"], ["float64"], sets, ["picks:int8"])
    return folder


def test_a_bundle_runs_them(folder):
    kernels = tvmops.load(folder)
    assert json.loads((folder / "manifest.json").read_text())["format"] == 2
    x = np.tile(X, 2)[:, :14]
    for found, expected in zip(kernels.add_and_sum(x, x, KEEP), exact(x, x, KEEP), strict=True):
        assert_close(found, expected)
    traced = torch.compile(kernels.add_and_sum.__call__, fullgraph=True, backend="aot_eager")
    assert len(traced(*map(torch.tensor, (x, x, KEEP)))) == 3
    for dtype, read in ("int8", "int8"), ("uint16", "int64"):
        assert_close(kernels.picked(X, np.ones(4, dtype)), X[:, 1])
        assert kernels.picked._plan(HOST, (X, np.ones(4, dtype)), (), {}).inputs[1].dtype == read
    for value in (), (1,), (1.0,):
        assert kernels.spelled(np.zeros(1), any=value) == spelling(None, value)
    with pytest.raises(tvmops.UnavailableError, match=r"'any=\(True,\)' .*k=3 .*picks:int8"):
        kernels.spelled(np.zeros(1), k=3, any=(True,))
    with pytest.raises(tvmops.InvalidArgumentError, match="width must divide"):
        kernels.pooled(X, width=4)


def test_a_bundle_is_checked_by_its_samples(folder, command):
    status, printed, _ = command("check", "--bundle", folder, "--json")
    checks = json.loads(printed)["checks"]
    assert not status and len(checks) == 5 and checks[0]["differences"]


DAMAGE = {
    "no parameters": lambda k: k.pop("parameters"),
    "one less": lambda k: k["parameters"].pop(),
    "one twice": lambda k: k["parameters"].append(k["parameters"][-1]),
    "an address last": lambda k: k["parameters"].append(k["parameters"].pop(0)),
    "an unknown role": lambda k: k["parameters"][0].update(role="other"),
    "no spec": lambda k: k.pop("spec"),
    "a result less": lambda k: k["spec"]["results"].pop(),
    "no tuple": lambda k: k["spec"].update(is_tuple=False),
    "a result's type": lambda k: k["spec"]["results"][0].update(dtype="complex64"),
    "overwrites": lambda k: k["spec"]["results"][0].update(overwrites=["y"]),
    "a test": lambda k: k["spec"].update(requirements=[{"test": ["lt", "y", 1], "message": ""}]),
    "a test of floats": lambda k: k["spec"].update(
        requirements=[{"test": ["power_of_two", 0.5], "message": ""}]
    ),
    "a mask of floats": lambda k: k["types"][2].__setitem__(1, "float32"),
    "a choice": lambda k: k.update(choices=[["x", {}]]),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_kernel_entry(folder, tmp_path, damage):
    copy = shutil.copytree(folder, tmp_path / "copy")
    content = json.loads((folder / manifest.FILE_NAME).read_text())
    damage(next(iter(content["operators"][0]["kernels"].values())))
    (copy / manifest.FILE_NAME).write_bytes(sealed(content))
    with pytest.raises(tvmops.CorruptFileError, match="damaged"):
        tvmops.load(copy)


@pytest.mark.parametrize(("op", "dtype"), [(add_and_sum, "bfloat16"), (pooled, "float64")])
def test_the_checker_passes_them(op, dtype):
    suite = Suite(op)
    outcome = suite.run(CaseGroup(dtype, {}))
    assert outcome.passed and len(outcome.shapes) > 5 and not suite.notes


def test_the_checker_names_a_wrong_result():
    @tvmops.operator(x="n")
    def pair(x):
        return te.compute(x.shape, lambda i: x[i]), te.compute(x.shape, lambda i: -x[i])

    pair.reference(lambda x: (x, x))
    with pytest.raises(AssertionError, match=r"value\[1\]"):
        tvmops.check_operator(pair, shapes=[(5,)])
    pair.reference(lambda x: x)
    with pytest.raises(tvmops.InvalidArgumentError, match=r"declaration gives \(5,\) and \(5,\)"):
        tvmops.check_operator(pair, shapes=[(5,)])


def test_check_grad():
    @tvmops.operator(x="n")
    def halves(x):
        return te.stored_as(te.compute(x.shape, lambda i: x[i] * x[i]), "float16")

    assert tvmops.check_grad(add_and_sum, (X, X + 1, KEEP)).checked == 2 * X.size
    assert tvmops.check_grad(halves, (X[0],)).checked == 14


@pytest.mark.parametrize(
    ("op", "work", "count"),
    [(add_and_sum, Workload((6, 70)), 5), (momentum, Workload((70,), out=("p", "m")), 2)],
)
@pytest.mark.parametrize("peer", ["torch", "jax"])
def test_peers_agree(op, work, count, peer, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.setattr(ours, "set_num_threads", lambda n: None)
    task = Task(op, work, usable_cores())
    calls = ours.prepare(task), (torch_peer.eager if peer == "torch" else jax_peer.prepare)(task)
    found, expected = ([call.to_numpy(x).copy() for x in call.run()] for call in calls)
    assert len(found) == count and difference(found, expected) < TOLERANCE["float32"]
    assert (calls[0].run()[0] != found[0]).any() == bool(work.out)


@pytest.mark.parametrize("op", [add_and_sum, pooled])
def test_the_tuner_compares_a_candidate_with_the_default(op):
    call = call_of(op, Workload((64, 140)), ("x",), runnable_levels()[0])
    jobs = [call.job(None), call.job((("rule", next(iter(call.space()))),))]
    with Compilers() as compilers:
        modules = dict(compilers.modules(jobs, time.monotonic() + 200))
    default, other = (Compiled(job.symbol, job.served, modules[job]) for job in jobs)
    work = Work(op._signature, call.sample, call.shapes, call.request.options, default)
    assert Comparison(work, None).trial(other, 0.01).status == "ok"


@pytest.mark.parametrize("op", [add_and_sum, pooled])
def test_a_bundles_tuned_kernel_is_checked_at_valid_sizes(op, tmp_path):
    call = call_of(op, Workload((64, 140)), ("x",), runnable_levels()[0])
    jobs = [call.job(None), call.job((("rule", next(iter(call.space()))),))]
    bundles.build(jobs, tmp_path)
    bundled = getattr(tvmops.load(tmp_path), op.__name__)
    assert list(tuned.mismatches(bundled, op, None, "float32", {})) == [""]


def test_a_record_keeps_a_static_value():
    work = Workload((8,), options={"any": (1, 1.0, True, -0.0, (2,))})
    subject = call_of(spelled, work, (), runnable_levels()[0]).subject
    record = records.Record(
        subject, (("rule", "elementwise"),), "wrong", (), (), {}, {}, "2026-01-01"
    )
    assert records.parse(record.to_json()).subject == subject
    other = replace(subject.variant, choices=(("any", (1, 1, 1, 0.0, (2,))),))
    assert other != subject.variant
