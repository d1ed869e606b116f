"""Loading a bundle and calling its operators."""

import inspect
import itertools
import os
import pickle
import re
import shlex
import shutil

import numpy as np
import pytest
from losses import (
    BOTH,
    CASES,
    HARD,
    STRUCTURES,
    Kind,
    assert_accurate,
    assert_case,
    assert_same_bits,
)
from processes import NO_TVM, run_python

import tvmops
from tvmops import softmax_with_cross_entropy as loss
from tvmops.runtime import bundle, library
from tvmops.runtime.processor import portable_levels, runnable_levels

TYPES = [("float32", None), ("float32", "float32")]
TYPES += [("bfloat16", None), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]


@pytest.fixture(params=portable_levels())
def at_level(request, bundle_folder):
    if request.param not in runnable_levels():
        pytest.skip(f"this processor lacks {request.param}")
    loaded = bundle.Bundle(bundle_folder, request.param)
    assert f"({request.param})" in repr(loaded)
    return loaded.softmax_with_cross_entropy


@pytest.fixture
def bundled(bundle_folder):
    return tvmops.load(bundle_folder).softmax_with_cross_entropy


@pytest.fixture
def copy(bundle_folder, tmp_path):
    return shutil.copytree(bundle_folder, tmp_path / "my kernels")


def test_a_moved_bundle_runs_without_tvm_a_compiler_or_a_cache(copy, tmp_path):
    run_python(
        NO_TVM,
        f"""
        import tvmops
        from losses import BOTH, Kind, assert_accurate
        operator = tvmops.load({str(copy)!r}).softmax_with_cross_entropy
        for kind in Kind(), Kind("bfloat16", "bfloat16", BOTH, True):
            assert_accurate(kind.inputs((40, 2003)), kind.options, operator=operator)
        """,
        PATH=tmp_path,
        CC=None,
        TVMOPS_CACHE_DIR=tmp_path / "cache",
    )
    assert not (tmp_path / "cache").exists()


def test_the_cases(at_level):
    cases = [case for case in CASES if case["dtype"] == "float32"]
    assert cases
    for case in cases:
        assert_case(at_level, case)


@pytest.mark.parametrize(("dtype", "soft"), TYPES)
def test_a_default_bundle_covers_every_option(at_level, dtype, soft):
    reductions = itertools.cycle(["mean", "sum", "none"])
    for tables, softcap in itertools.product([(), ("weight",), ("prior",), BOTH], [False, True]):
        kind = Kind(dtype, soft, tables, softcap)
        for name, (shape, axis) in STRUCTURES.items():
            if name == "huge" and len(tables) != 2 * softcap:  # Its reference is slow.
                continue
            inputs = kind.inputs(shape, axis)
            if not soft:
                inputs["labels"].flat[1] = -7
            options = {"label_smoothing": 0.2, "z_loss": 0.01, "ignore_index": -7, "axis": axis}
            options |= kind.options | {"reduction": next(reductions)}
            assert_accurate(inputs, options, -0.5, at_level)


def test_one_of_two_gradients_and_in_place(bundled):
    inputs = Kind(soft="float32").inputs((5, 70))
    value, gradients = bundled.value_and_grad(**inputs, wrt=(0, 1))
    for position, gradient in enumerate(gradients):
        assert_same_bits(bundled.value_and_grad(**inputs, wrt=position), (value, gradient))
    assert_same_bits(bundled.value_and_grad(**inputs, out=inputs["logits"]), (value, gradients[0]))


def test_load_picks_the_best_level(bundle_folder, monkeypatch):
    for first, level in enumerate(runnable_levels()):
        if level in portable_levels():
            monkeypatch.setattr(bundle, "runnable_levels", lambda n=first: runnable_levels()[n:])
            assert f"({level})" in repr(tvmops.load(bundle_folder))
    monkeypatch.setattr(bundle, "runnable_levels", lambda: ("riscv64",))
    with pytest.raises(tvmops.UnavailableError, match="this processor runs riscv64"):
        tvmops.load(bundle_folder)


def test_a_bundled_operator_has_the_same_signature_and_errors(bundled):
    assert inspect.signature(bundled) == inspect.signature(loss)
    assert bundled.__doc__ == loss.__doc__
    for changes in {"labels": [0, 3]}, {"label_smoothing": 2}, {"softcap": 0}, {"weight": [1.0]}:
        arguments = HARD.inputs((2, 3)) | changes
        with pytest.raises(tvmops.InvalidArgumentError) as expected:
            loss(**arguments)
        with pytest.raises(tvmops.InvalidArgumentError, match=re.escape(str(expected.value))):
            bundled(**arguments)


@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        (Kind("float64"), "--dtype float64"),
        (Kind("float16"), "--dtype float16"),
        (Kind("float32", "float64"), "--with labels:float64"),
    ],
    ids=str,
)
def test_a_lacking_variant_gives_the_build_command(copy, kind, flag):
    with pytest.raises(tvmops.UnavailableError) as caught:
        tvmops.load(copy).softmax_with_cross_entropy(**kind.inputs((2, 3)))
    command = re.fullmatch(r"softmax_with_cross_entropy: .*`(.*)`\.", str(caught.value))[1]
    words = ["tvmops", "build", "softmax_with_cross_entropy", "-o", str(copy)]
    assert shlex.split(command)[:5] == words
    for wanted in flag, "--dtype float32", "--dtype bfloat16":
        assert wanted in command


def test_a_lacking_operator(bundle_folder):
    kernels = tvmops.load(bundle_folder)
    assert not hasattr(kernels, "rms_norm")
    with pytest.raises(tvmops.UnavailableError, match="no operator named rms_norm"):
        kernels.rms_norm(np.ones(3))


def test_a_bundle_and_its_operators_pickle(bundle_folder, bundled):
    inputs = HARD.inputs((2, 3))
    kernels, operator = pickle.loads(pickle.dumps((tvmops.load(bundle_folder), bundled)))
    assert str(bundle_folder) in repr(kernels)
    assert isinstance(operator, bundle.BundledOperator)
    assert_same_bits(operator(**inputs), bundled(**inputs))
    assert_same_bits(kernels.softmax_with_cross_entropy(**inputs), bundled(**inputs))


@pytest.mark.parametrize(
    ("name", "words"), [("absent", "does not exist"), ("file", "not a folder"), ("", "no manifest")]
)
def test_a_path_that_is_no_bundle(tmp_path, name, words):
    (tmp_path / "file").touch()
    with pytest.raises(tvmops.UnavailableError, match=f"{words}.*`tvmops build -o "):
        tvmops.load(tmp_path / name)


def test_a_loaded_bundle_outlives_files_that_are_copied_over_it(copy, bundle_folder):
    run_python(
        f"""
        import shutil, numpy as np, tvmops
        operator = tvmops.load({str(copy)!r}).softmax_with_cross_entropy
        x = np.ones((2, 3), np.float32)
        before = operator.value_and_grad(x, [0, 1])[0]
        shutil.copytree({str(bundle_folder)!r}, {str(copy)!r}, dirs_exist_ok=True)
        assert operator.value_and_grad(x, [0, 1])[0] == before
        """
    )


def test_it_loads_where_code_cannot_run_from_memory(copy, monkeypatch):
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.delattr(os, "memfd_create")
    value = tvmops.load(copy).softmax_with_cross_entropy(np.zeros((1, 4), np.float32), [0])
    assert value == pytest.approx(np.log(4))
