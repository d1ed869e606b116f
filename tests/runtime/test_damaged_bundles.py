"""A bundle that is damaged in any way is refused before any of its code is loaded."""

import contextlib
import json
import os
import re
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from mutations import mutated, spliced
from old_files import BUNDLE, runs_here, sealed

import tvmops
from tvmops.runtime import bundle, manifest, processor
from tvmops.runtime.library import CpuKernel

TEXT = (BUNDLE / "manifest.json").read_bytes()
ONES = np.ones((2, 3), np.float32)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(BUNDLE, tmp_path / "my kernels")


@pytest.fixture
def _nothing_loads(monkeypatch):
    monkeypatch.setattr(
        bundle, "open_library", lambda path, code: pytest.fail(f"{path} was loaded")
    )


def linked_outside(path, data):
    (outside := path.parents[1] / path.name).write_bytes(data)
    path.symlink_to(outside)


FILE_DAMAGE = {
    "missing": (lambda path, data: None, "is missing"),
    "cut": (lambda path, data: path.write_bytes(data[:1000]), "checksum"),
    "altered": (lambda path, data: path.write_bytes(b"\0" + data[1:]), "checksum"),
    "swapped": (
        lambda path, data: shutil.copy(np._core._multiarray_umath.__file__, path),
        "checksum",
    ),
    "a folder": (lambda path, data: path.mkdir(), "is missing"),
    "a pipe": (lambda path, data: os.mkfifo(path), "is missing"),
    "a link to itself": (lambda path, data: path.symlink_to(path), "is missing"),
    "a link to outside": (linked_outside, "outside the bundle"),
}


@pytest.mark.usefixtures("_nothing_loads")
@pytest.mark.parametrize("pattern", ["*.so", "*.npz"])
@pytest.mark.parametrize(("damage", "words"), FILE_DAMAGE.values(), ids=FILE_DAMAGE)
def test_a_damaged_file(folder, pattern, damage, words):
    (path,) = folder.glob(pattern)
    data = path.read_bytes()
    path.unlink()
    damage(path, data)
    with pytest.raises(tvmops.CorruptFileError, match=rf"^{re.escape(str(path))}: .*{words}.*\.$"):
        tvmops.load(folder)


@runs_here
def test_a_folder_of_links_to_one_bundle_is_that_bundle(tmp_path):
    for path in BUNDLE.iterdir():
        (tmp_path / path.name).symlink_to(path)
    np.testing.assert_array_equal(tvmops.load(tmp_path).prelu(-ONES, ONES), -ONES)


def changed(**fields):
    return sealed(json.loads(TEXT) | fields)


def edited(old, new):
    assert old in TEXT
    return sealed(json.loads(TEXT.replace(old, new)))


MANIFEST_DAMAGE = {
    "empty": (b"", "damaged"),
    "cut": (TEXT[: len(TEXT) // 2], "damaged"),
    "binary": (b"\xff\x00\x81" * 9, "damaged"),
    "a list": (b"[]", "wrong form"),
    "no fields": (b"{}", "'format' is missing"),
    "deeply nested": (b"[" * 100_000, "nested too deeply"),
    "too large": (TEXT.ljust(manifest.LARGEST_BYTES + 1), "larger than 16 MiB"),
    "a changed type": (TEXT.replace(b'"float32"', b'"float16"'), "checksum"),
    "too new": (b'{"format": 99}', "format 99.*Upgrade tvmops"),
    "too old": (changed(format=0), "no format 0"),
    "a wrong field": (changed(modules=3), "'modules' has the wrong form"),
    "no modules": (changed(modules=[]), "no target"),
    "a path upward": (edited(b'"kernels-', b'"../kernels-'), "not a file in the bundle"),
    "a path from the root": (edited(b'"samples-', b'"/samples-'), "not a file in the bundle"),
    "CPU code for a GPU": (edited(b'"x86-64-v2"', b'"cuda"'), "not a file in the bundle"),
    "a name twice": (edited(b'"prelu"', b'"picked"'), "operator, or one twice"),
    "a private name": (edited(b'"prelu"', b'"_library"'), "cannot name an operator"),
    "a negative size": (edited(b'"*rows",\n       [', b"-1, ["), "wrong spec"),
    "a table that leads": (edited(b'"neutral": null', b'"neutral": "ones"'), "neutral value"),
    "a huge limit": (edited(b'"low": 0.0', b'"low": ' + b"9" * 400), "wrong range"),
    "an unknown formula": (edited(b'"sub"', b'"pow"'), "wrong spec"),
}


@pytest.mark.usefixtures("_nothing_loads")
@pytest.mark.parametrize(("text", "words"), MANIFEST_DAMAGE.values(), ids=MANIFEST_DAMAGE)
def test_a_damaged_manifest(folder, text, words):
    (path := folder / "manifest.json").write_bytes(text)
    with pytest.raises(tvmops.CorruptFileError, match=rf"^{re.escape(str(path))}: .*{words}.*\.$"):
        tvmops.load(folder)


@runs_here
def test_a_kernel_that_the_module_lacks(folder):
    (folder / "manifest.json").write_bytes(edited(b'"prelu_', b'"other_'))
    with pytest.raises(tvmops.CorruptFileError, match="lacks a kernel of prelu"):
        tvmops.load(folder).prelu(ONES, ONES)


@runs_here
@pytest.mark.usefixtures("_nothing_loads")
@pytest.mark.parametrize(
    ("level", "feature"), [("v2", "SSE42"), ("v3", "BMI2"), ("v4", "AVX512BW")]
)
def test_code_that_this_processor_cannot_run(folder, level, feature, monkeypatch):
    (folder / "manifest.json").write_bytes(edited(b'"x86-64-v2"', f'"x86-64-{level}"'.encode()))
    features = dict.fromkeys(processor.__cpu_features__, True) | {feature: False}
    monkeypatch.setattr(processor, "__cpu_features__", features)
    monkeypatch.setattr(bundle, "runnable_levels", processor.runnable_levels.__wrapped__)
    with pytest.raises(tvmops.UnavailableError, match=f"code for x86-64-{level}, but this proc"):
        tvmops.load(folder)


@given(spliced(TEXT))
def test_any_bytes_give_the_same_manifest_or_a_reason(text):
    try:
        assert manifest.parse(text) == manifest.parse(TEXT)
    except ValueError as error:
        assert str(error)


@runs_here
@settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mutated(json.loads(TEXT)))
def test_any_field_under_a_right_checksum_gives_a_result_or_our_error(folder, monkeypatch, content):
    # No reader can tell that a manifest lies about native code, so none is run.
    monkeypatch.setattr(CpuKernel, "prepare", lambda *_: lambda *_: 0)
    (folder / "manifest.json").write_bytes(sealed(content))
    try:
        kernels = tvmops.load(folder)
    except tvmops.Error:
        return
    for call in (
        lambda: kernels.softmax_with_cross_entropy.value_and_grad(ONES, [0, 1]),
        lambda: kernels.softmax_with_cross_entropy(ONES, ONES, softcap=2),
        lambda: kernels.prelu(ONES, ONES[0]),
        lambda: kernels.picked(ONES, [0, 1], form="squared"),
        lambda: kernels.picked.value_and_grad(ONES, [0, 1], form="squared"),
    ):
        with contextlib.suppress(tvmops.Error):
            call()
