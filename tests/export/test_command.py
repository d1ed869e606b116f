"""`tvmops export`: what it puts in a library, and what it leaves on the disk."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import made_up_records
import numpy as np
import pytest
from exporting import NAMES, ROOT, SMALL, Twin

import tvmops
from tvmops.artifacts import exports
from tvmops.cli.selection import declared
from tvmops.errors import UnavailableError
from tvmops.frontend import bundling

OTHERS = ROOT / "tests/exported_operators.py"
X = np.arange(48, dtype=np.float32).reshape(4, 12)


def test_set_fixes_a_static_option(command, tmp_path):
    library, taps = tmp_path / "new folder, 100%" / "a.b.so", "taps=(1.0, 0.5, 3.0)"
    words = NAMES["pooled"], "-o", library, *SMALL, "--set", taps, "--set", "width=4", "--json"
    status, out, err = command("export", *words)
    assert not status and "width is given at each call" in err
    assert json.loads(out)["functions"][0] == "pooled(x, width, result)"
    assert "taps: fixed at (1.0, 0.5, 3.0)" in library.with_suffix(".h").read_text()
    Twin(library, "pooled").assert_alike(X, width=3, taps=(1.0, 0.5, 3.0))


def test_a_tuned_kernel_serves_the_calls_of_its_record(command, tmp_path, monkeypatch):
    """The tuned kernel is swapped for another operator's, so that its use shows."""
    made_up_records.write(tmp_path, made_up_records.record(tvmops.softmax, (40, 77)))

    def swapped(jobs, *rest, build=exports.build):
        other = {job: replace(job, operator=Renamed()) for job in jobs if job.variant.tuning}
        assert len(other) == 1
        return build([other.get(job, job) for job in jobs], *rest)

    class Renamed:
        _signature = tvmops.softmax._signature
        _program, _traced_spec = tvmops.log_softmax._program, tvmops.log_softmax._traced_spec

    monkeypatch.setattr(exports, "build", swapped)
    library = tmp_path / "tuned.so"
    assert not command("export", "softmax", "-o", library, *SMALL, "--log-dir", tmp_path)[0]
    for shape, tuned in ((40, 77), 1), ((2, 21, 77), 1), ((40, 78), 0), ((4000, 77), 0):
        x, gradient = np.zeros((2, *shape), np.float32)
        upstream = np.random.default_rng(0).random(shape, np.float32)
        Twin(library, "softmax").call([x], {}, [upstream, gradient], "_grad")
        expected = (tvmops.softmax, tvmops.log_softmax)[tuned].value_and_grad(x, upstream=upstream)
        np.testing.assert_allclose(gradient, expected[1], atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("scale", "-o", "ops.py"), "must end in .so"),
        (("scale", "-o", "mine.so"), "did not write this file"),
        (("scale", "-o", "folder.so"), "is not a file"),
        (("scale", "-o", "mine.h/ops.so"), "is not a folder that you can write to"),
        (("linear_cross_entropy", "-o", "ops.so"), "linear_cross_entropy: "),
        ((f"{OTHERS}:last_error", "-o", "ops.so"), "a name that no other function"),
        ((f"{OTHERS}:one_or_two", "-o", "ops.so"), "the number of its results depends"),
        ((NAMES["awkward"], "-o", "ops.so", "--set=flip=True", "--set=flip=False"), "one value"),
    ],
)
def test_a_bad_request_writes_nothing(command, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.so").mkdir()
    (tmp_path / "mine.h").write_text("mine")
    status, _, err = command("export", *words)
    assert status and message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.so", "mine.h"]
    assert (tmp_path / "mine.h").read_text() == "mine"


def test_a_failed_or_killed_export_leaves_the_old_files(command, tmp_path, monkeypatch):
    words = "export", "scale", "-o", str(tmp_path / "ops.so"), *SMALL
    assert not command(*words)[0]
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    words = "export", "clip", *words[2:]

    def fail(*_, **__):
        raise UnavailableError("the linker failed")

    monkeypatch.setattr(exports.export, "link", fail)
    assert command(*words)[0] == 1
    killing = (
        "import os, tvmops.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); tvmops.cli.main()"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", killing, *words], env=environment)
    assert done.returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in before} == before


def test_default_types_cover_float32_parameters_beside_16_bit_activations():
    def types(operator):
        jobs = filter(bundling.is_usual, bundling.plan([operator], ["native"], ["bfloat16"]))
        return {"".join(dtype[0] for _, dtype in job.variant.types) for job in jobs}

    assert types(declared(f"{ROOT}/benchmarks/stages.py:add_norm")) == {"bbb", "bbf", "bff"}
    assert types(tvmops.linear_distillation) == {"bbbb", "bfbf"}
