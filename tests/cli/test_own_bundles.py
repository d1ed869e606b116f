"""Bundles of users' operators."""

import json
import shlex
import shutil

import numpy as np
import pytest
from processes import COMMAND, NO_TVM, run_python

import tvmops
from tvmops.cli.build import build

# It has a built-in's name, and another meaning.
SOURCE = """
import tvmops
from tvm import te

@tvmops.operator(x="*rows cols", by="cols")
def scale(x, by, *, shift: float, mode="plain"):
    if mode not in ("plain", "1 over"):
        raise tvmops.InvalidArgumentError(f"scale: there is no mode {mode}.")
    factor = (lambda c: by[c]) if mode == "plain" else (lambda c: 1 / by[c])
    return te.compute(x.shape, lambda r, c: te.log(x[r, c]) * factor(c) + shift)

@scale.gradient
def gradient(upstream, x, by, *, shift, mode):
    factor = (lambda c: by[c]) if mode == "plain" else (lambda c: 1 / by[c])
    return {"x": te.compute(x.shape, lambda r, c: upstream[r, c] * factor(c) / x[r, c])}
"""
ARRAYS = (np.full((2, 3), np.e), np.full(3, 4.0))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    source = tmp_path_factory.mktemp("own") / "my ops.py"
    source.write_text(SOURCE)
    build(source.parent / "kernels", [f"{source}:scale"], ["native"], ["float64"])
    source.unlink()
    return source


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.parent / "kernels", tmp_path / "kernels")


def test_it_is_checked_without_its_source_or_tvm(folder):
    report = json.loads(
        run_python(NO_TVM, COMMAND.format(["check", f"--bundle={folder}", "--json"]))
    )
    (check,) = report["checks"]
    assert check["passed"] and check["calls"] > 3 and check["differences"]
    notes = " ".join(note["note"] for note in report["notes"])
    assert "shift=0.5" in notes and "no gradient for by" in notes


def test_the_advice_builds_the_missing_variant(original, folder, command):
    arrays = (ARRAYS[0], ARRAYS[1].astype(np.float32))
    with pytest.raises(tvmops.UnavailableError) as caught:
        tvmops.load(folder).scale(*arrays, shift=1, mode="1 over")
    original.write_text(SOURCE)
    assert command(*shlex.split(str(caught.value).split("`")[1])[1:], "--set", "shift=7")[0] == 0
    status, _, err = command("build", f"{original}:scale", "-o", folder, "--set", "mode=odd")
    assert (status, err) == (2, "scale: there is no mode odd.\n")
    original.unlink()

    np.testing.assert_allclose(tvmops.load(folder).scale(*arrays, shift=1, mode="1 over"), 1.25)
    assert len(list(folder.glob("samples-*"))) == 1
    status, out, _ = command("check", "--bundle", folder, "--json")
    assert status == 0 and "shift=7.0" in out
    assert [check["calls"] for check in json.loads(out)["checks"]] == [12, 12]


def test_no_command_is_given_where_none_would_help(folder, library_folder):
    with pytest.raises(tvmops.UnavailableError, match=r"does not provide that gradient\.$"):
        tvmops.load(folder).scale.value_and_grad(*ARRAYS, shift=0, wrt="by")
    with pytest.raises(tvmops.UnavailableError, match=r"^[^`]*expand it first[^`]*$"):
        tvmops.load(library_folder).prelu(np.ones((5, 1), np.float32), np.ones(3, np.float32))


def test_list_says_where_it_came_from(original, folder, command):
    assert (
        f"Gradients: x.\n    Built from {original}:scale." in command("list", "--bundle", folder)[1]
    )


def test_stored_samples_take_no_other_options(folder, command):
    status, _, err = command("check", "--bundle", folder, "--set", "shift=1")
    assert status == 2 and "Give --set to `tvmops build`" in err


def test_damaged_samples_are_refused(folder):
    (samples,) = folder.glob("samples-*")
    samples.write_bytes(samples.read_bytes()[:-1])
    with pytest.raises(tvmops.CorruptFileError, match="samples does not match"):
        tvmops.load(folder)
