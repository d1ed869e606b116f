"""Integers and conditions come back as int64 and bool."""

import ml_dtypes
import numpy as np
import pytest
import torch
from declaring import normal, of_rows
from tvm import te

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu

SOURCE = """
import tvmops
from tvm import te

@tvmops.operator(x="*rows cols")
def positives(x):
    k = te.reduce_axis((0, x.shape[1] - 1))
    tests = te.compute((x.shape[0], x.shape[1] - 1), lambda r, c: x[r, c] > 0)
    return te.compute(x.shape[:1], lambda r: te.sum(tests[r, k].astype("int64"), axis=k))
"""


@tvmops.operator(x="*rows cols")
def argmax(x):
    top = of_rows(te.max, x)
    return of_rows(te.min, x, lambda r, k, value: te.if_then_else(value == top[r], k, x.shape[1]))


@tvmops.operator(x="*rows cols")
def is_peak(x):
    top = of_rows(te.max, x)
    return te.compute(x.shape, lambda r, c: x[r, c] == top[r])


def test_an_argmax_of_bfloat16_logits(on_target):
    logits = np.zeros((1, 50257), ml_dtypes.bfloat16)
    logits[0, 30001] = 1
    found = on_target(argmax)(logits)
    assert found.dtype == np.int64 and found.tolist() == [30001]


def test_a_condition(on_target):
    for shape in [(1, 1), (37, 5), (5, 131), (2, 70001)]:
        x = normal(*shape).astype(np.float32)
        found = on_target(is_peak)(x)
        assert found.dtype == bool
        np.testing.assert_array_equal(found.view(np.uint8), x == x.max(1, keepdims=True))


def test_integers_keep_all_their_bits_and_have_no_slope():
    x = np.array([3, -5], np.float32)
    value, gradient = tvmops.transform.value_and_grad(lambda a: a.astype("int64") * 2**60 + 1, x)
    assert value.tolist() == [3 * 2**60 + 1, -5 * 2**60 + 1] and gradient.tolist() == [0, 0]


def test_a_bad_index_on_cuda_gives_the_least_integer():
    @tvmops.operator(x="n", places="int m")
    def signs(x, places):
        return te.compute(places.shape, lambda i: te.if_then_else(x[places[i]] > 0, 1, 0))

    assert OnGpu(signs, Emulator())(np.ones(2), np.array([1, 2])).tolist() == [1, -(2**63)]


@pytest.mark.parametrize("compiled", [False, True])
def test_on_tensors_they_require_no_gradient(compiled):
    def step(x):
        return argmax(x), tvmops.transform(lambda a: a > 0, x)

    x = torch.tensor(normal(4, 9), requires_grad=True)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    for _ in range(2):  # The second call takes the shortcut.
        for found, expected in zip(step(x), (x.argmax(1), x > 0), strict=True):
            torch.testing.assert_close(found, expected)
            assert not found.requires_grad


def test_in_a_bundle(tmp_path, command):
    (tmp_path / "ops.py").write_text(SOURCE)
    flags = ("--target", "native", "--dtype", "float32", "-o", tmp_path / "kernels")
    assert command("build", f"{tmp_path}/ops.py:positives", *flags)[0] == 0
    found = tvmops.load(tmp_path / "kernels").positives(np.ones((2, 4), np.float32))
    assert found.dtype == np.int64 and found.tolist() == [3, 3]
    assert '"format": 2' in (tmp_path / "kernels/manifest.json").read_text()
    assert command("check", "--bundle", tmp_path / "kernels")[0] == 0


@pytest.mark.thorough
def test_bench_times_the_value_alone(tmp_path, command):
    (tmp_path / "ops.py").write_text(SOURCE)
    status, output, _ = command("bench", f"{tmp_path}/ops.py:positives", "--shape", "4x8")
    assert status == 0 and "tvmops" in output


def test_a_cast_from_floats_reaches_all_of_int64(on_target):
    operator = on_target(tvmops.transform._operator(lambda a: a.astype("int64"), 1))
    found = operator(np.array([9e18, -6e18, -2.5, 1e30, -np.inf, np.nan]))
    assert found.tolist() == [9 * 10**18, -6 * 10**18, -2, 2**63 - 1, -(2**63), -(2**63)]


@tvmops.operator(ids="int n", table="buckets", scale="")
def bucketed(ids, table, scale):
    return te.compute(ids.shape, lambda i: table[ids[i] & 3] * scale())


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_a_uint64_past_int64_is_refused(library):
    table, ids = library(np.arange(4.0)), np.array([5, 2**63 - 1, 2**63 + 6], np.uint64)
    assert bucketed(library(ids[:2]), table, 1.0).tolist() == [1, 3]
    with pytest.raises(tvmops.InvalidArgumentError, match=rf"ids\[2\] is {2**63 + 6}"):
        bucketed(library(ids), table, 1.0)


def test_a_number_takes_the_arithmetics_type_after_an_input_of_integers():
    gradient = bucketed.value_and_grad(np.arange(3), np.ones(4, np.float32), 2.0, wrt="scale")[1]
    assert gradient.dtype == np.float32 and gradient == 3
