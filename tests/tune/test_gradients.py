"""Which gradients `tune`, `bench` and `show` cover, and that training then uses the record."""

import json
from dataclasses import replace

import pytest
import torch
from made_up_records import LEVEL, record, write

import tvmops
from tvmops.cli.tune import _work
from tvmops.frontend.sources import find
from tvmops.tune.subjects import call_of

SOURCE = """
import tvmops
from tvm import te


@tvmops.operator(x="*rows cols", residual="*rows cols", gain="cols")
def add_norm(x, residual, gain):
    k = te.reduce_axis((0, x.shape[1]))
    z = te.compute(x.shape, lambda r, c: x[r, c] + residual[r, c])
    square = te.compute(x.shape[:1], lambda r: te.sum(z[r, k] * z[r, k], axis=k))
    return te.compute(x.shape, lambda r, c: z[r, c] * gain[c] / te.sqrt(square[r] / x.shape[1]))
"""
ALL = ("x", "residual", "gain")


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "residual_norm.py").write_text(SOURCE)
    return f"{path}:add_norm"


def planned(operator, shapes=(), wrts=None):
    return [call_of(*each, LEVEL) for each in _work([operator], shapes, (), (), (), wrts, LEVEL)]


@pytest.mark.parametrize(
    ("wrts", "expected"), [(None, [ALL, ("x",), ()]), (["gain", "x"], [("x", "gain"), ()])]
)
def test_the_calls_that_are_tuned(name, wrts, expected):
    assert [c.subject.variant.gradients for c in planned(find(name), ["40x77"], wrts)] == expected


def test_workloads_that_differ_in_their_spread_are_one_call():
    assert [call.subject.shape for call in planned(tvmops.softmax)] == [(512, 50257)]


def test_autograd_a_bundle_and_show_use_the_record(name, tmp_path, monkeypatch, command):
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", str(tmp_path / "logs"))
    declared = find(name)
    winner = replace(record(declared), subject=planned(declared, ["40x77"])[0].subject)
    write(tmp_path / "logs", winner)
    flags = ("--target", "native", "--dtype", "float32")
    assert command("build", name, "-o", tmp_path / "kernels", *flags)[0] == 0

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(40, 77), (40, 77), (77,)]]
    plain = torch.nn.functional.rms_norm(inputs[0] + inputs[1], (77,), inputs[2], 0.0)
    upstream = torch.randn(40, 77)
    expected = torch.autograd.grad(plain, inputs, upstream)
    for operator in declared, tvmops.load(tmp_path / "kernels").add_norm:
        found = torch.autograd.grad(operator(*inputs), inputs, upstream)
        torch.testing.assert_close(found, expected)
        variants = [plan.variant for plan in operator._plans.values() if plan.wrt]
        assert {variant.tuning for variant in variants} == {winner.tuning}
    assert f"uses tuning record {winner.name}" in command("show", name, "--shape", "40x77")[1]
    output = command("show", name, "--shape", "40x77", "--wrt", "gain")[1]
    assert "gradient of gain\n" in output and "uses the default" in output


@pytest.mark.thorough
def test_bench_times_the_named_gradients(name, command):
    status, output, _ = command("bench", name, "--shape", "4x7", "--wrt", "residual", "--json")
    assert status == 0 and json.loads(output)["results"][0]["wrt"] == ["residual"]


@pytest.mark.parametrize("verb", ["tune", "bench", "show"])
@pytest.mark.parametrize(
    ("wrt", "message"), [("weight", "one of logits, labels"), ("labels", "--with labels:float32")]
)
def test_a_gradient_that_the_call_lacks(command, verb, wrt, message):
    status, _, errors = command(verb, "softmax_with_cross_entropy", "--shape", "4x7", "--wrt", wrt)
    assert status == 2 and message in errors
