import json
import shlex
from pathlib import Path

import pytest
from operators import EXAMPLES
from processes import COMMAND, NO_TVM, run_python

import tvmops
from tvmops.check import limits
from tvmops.runtime.processor import runnable_levels

OP = "softmax_with_cross_entropy"
STAGES = Path(__file__).parents[2] / "benchmarks" / "stages.py"


def test_list(command):
    status, out, _ = command("list", "--json")
    assert status == 0
    gradients = {entry["name"]: entry["gradients"] for entry in json.loads(out)}
    assert (gradients[OP], gradients["prelu"]) == (["logits", "labels"], ["x", "alpha"])
    assert "rms_norm(x, gain, *, eps=1e-06)" in command("list", EXAMPLES["rms_norm"])[1]
    assert f"{OP}(logits, labels, *, weight=None" in command("list")[1]


def test_list_of_a_bundle_gives_its_types(command, bundle_folder):
    assert (
        "Types: bfloat16 logits, float32 labels." in command("list", "--bundle", bundle_folder)[1]
    )


def test_info_names_what_is_missing(command, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    report = json.loads(command("info", "--json")[1])
    assert report["versions"]["tvmops"] == tvmops.__version__
    assert report["processor"]["levels"] == list(runnable_levels())
    assert any("Install gcc" in line for line in report["missing"])
    assert "Install gcc" in command("info")[1]


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("plan", "d_logits["),
        ("te", '"d_logits"'),
        ("passes", "# After vjp:"),
        ("schedule", "# wide_rows"),
        ("source", ".text"),
    ],
)
def test_show(command, stage, text):
    status, out, _ = command("show", OP, "--stage", stage, "--with", "weight", "--set", "softcap=9")
    assert status == 0
    assert "float32 weight, softcap" in out.splitlines()[0]
    assert text in out


def test_show_gives_a_short_plan(command):
    def plan(name, shape):
        status, out, _ = command("show", f"{STAGES}:{name}", "--shape", shape)
        assert status == 0 and len(out.splitlines()) < 50
        return out

    out = plan("add_norm", "8192x4096")
    assert "rule wide_rows, over 8192 x 4096" in out and "kept for a row: squares" in out
    assert "rule narrow_rows" in plan("add_norm", "8192x10")
    out = plan("picked_sums", "rows=4096,cols=512,n=100")
    assert "stored: sums, 16 KiB, since it is read at other indices" in out
    assert "scalar: terms go one after another" in out


@pytest.mark.parametrize("name", ["clip", "prelu", EXAMPLES["focal_loss"]], ids=lambda n: n[-10:])
def test_show_needs_no_value_for_a_number(command, name):
    status, out, _ = command("show", name)
    assert status == 0
    assert "gradient of" in out.splitlines()[0]


def test_a_setting_goes_to_the_operators_that_have_it(command, library_folder):
    words = ["clip", "softmax", "--set", "axis=0", "--set", "low=-inf", "--json"]
    status, out, _ = command("check", "--bundle", library_folder, *words)
    clip, softmax = (check["worst"] for check in json.loads(out)["checks"])
    assert status == 0
    assert "low=-inf" in clip and "axis" not in clip and "axis=0" in softmax


def test_show_words_a_negated_condition(command):
    assert (
        "if not (inner == 1)" in command("show", OP, "--target", "cuda", "--stage", "schedule")[1]
    )


@pytest.mark.thorough
def test_check_covers_every_type(command):
    status, out, _ = command("check", "softmax", "--json", "--seed", 3)
    checks = json.loads(out)["checks"]
    assert status == 0, [check for check in checks if not check["passed"]]
    assert {check["dtype"] for check in checks} == {"float32", "float64", "float16", "bfloat16"}
    assert all(bool(check["differences"]) == (check["dtype"] == "float64") for check in checks)
    assert all(check["calls"] and 0 < check["error_over_limit"] <= 1 for check in checks)


def test_check_of_a_bundle_needs_no_tvm(library_folder):
    out = run_python(NO_TVM, COMMAND.format(["check", "softmax", f"--bundle={library_folder}"]))
    assert "1 of 1 checks passed on the CPU" in out
    assert "Finite differences are skipped" in out
    assert "--dtype float32 --dtype float64 --target" in out


@pytest.mark.thorough
def test_check_of_a_default_bundle_covers_both_types(command, bundle_folder):
    status, out, _ = command("check", "--bundle", bundle_folder)
    assert status == 0 and "10 of 10 checks passed on the CPU" in out
    assert "--dtype bfloat16 --dtype float32 --dtype float64`" in out


def test_a_failed_check_exits_with_1_and_can_be_repeated(command, library_folder, monkeypatch):
    monkeypatch.setitem(limits.ELEMENT_TOLERANCE, "float32", 1e-12)
    words = ["scale", "--bundle", library_folder, "--set", "bias=0.3", "--seed", 5]
    status, out, _ = command("check", *words)
    assert status == 1
    assert "FAILED" in out
    assert "times the limit" in out
    assert command(*shlex.split(out.split("`")[-2])[1:])[:2] == (1, out)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["show", "nothing"], "there is no such operator"),
        (["show", OP, "--set", "softcap=-1"], "softcap is -1"),
        (["show", OP, "--set", "colour=red"], "no argument named colour"),
        (["show", OP, "--with", "labels:int3"], "'int3'"),
        (["build", "-o", "unused", "--dtype", "int8"], "--dtype"),
        (["build", "-o", "unused", "--target", "abacus"], "--target"),
        (["build", "-o", __file__], "cannot be written"),
        (["check", "--device", "abacus"], "--device"),
        (["check", "transform"], "@tvmops.operator"),
        (["build", "transform", "-o", "unused"], "@tvmops.operator"),
        (["build", "linear_cross_entropy", "-o", "unused"], "a bundle that holds it has both"),
        (["show", OP, "--shape", "1x" * 70 + "3"], "at most 64 axes"),
        (["check", "--set", "colour=red"], "none of the operators"),
        (["check", "--set", "epsilon=2"], "label_smooth: epsilon is 2"),
        (["check", "clip", "--set", "low=9"], "at most high"),
        (["build", "-o", "unused", "--with", "colour"], "none of the operators"),
        (["build"], "Missing option"),
    ],
)
def test_wrong_usage_exits_with_2_and_a_message(command, words, text):
    status, _, err = command(*words)
    assert status == 2
    assert text in err
