"""What the first release wrote is read whole, and its kernels give the right numbers."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from old_files import BUNDLE, FORMAT_1, runs_here, sealed
from processes import COMMAND, NO_TVM, run_python
from torch.nn.functional import cross_entropy

import tvmops
from tvmops.artifacts import logs, records
from tvmops.runtime import manifest
from tvmops.runtime.cuda.launches import Description
from tvmops.schedules import knobs

X = np.linspace(-2, 3, 2 * 3 * 40, dtype=np.float32).reshape(2, 3, 40)


def assert_holds(found, written):
    """Every field that was written is there. A later version may have more."""
    if isinstance(written, dict):
        for key in written:
            assert_holds(found[key], written[key])
    elif isinstance(written, list):
        for item, expected in zip(found, written, strict=True):
            assert_holds(item, expected)
    else:
        assert found == written


@pytest.mark.parametrize("folder", [FORMAT_1, BUNDLE], ids=["tuned and CUDA", "a user's"])
def test_a_manifest_is_read_whole(folder):
    written = json.loads((folder / "manifest.json").read_text())
    del written["format"], written["sha256"]
    found = asdict(manifest.read(folder / "manifest.json"))
    for kernel in (kernel for entry in found["operators"] for kernel in entry["kernels"].values()):
        (result,) = kernel["spec"]["results"]
        assert not result["overwrites"]
        kernel["outline"] = {"result": result["axes"], "bounds": kernel["spec"]["bounds"]}
    for kernel in (k for entry in written["operators"] for k in entry["kernels"].values()):
        kernel["outline"] = kernel["outline"] or {}
    assert_holds(found, written)


@pytest.mark.filterwarnings("error")
def test_a_log_is_read_whole_and_its_records_keep_their_names():
    lines = (FORMAT_1 / "log.jsonl").read_text().splitlines()
    found = logs.read(FORMAT_1 / "log.jsonl")
    assert_holds(
        [json.loads(r.to_json()) | {"format": 1} for r in found], [*map(json.loads, lines)]
    )
    (entry, _) = manifest.read(FORMAT_1 / "manifest.json").operators
    (tuning,) = (variant.tuning for variant in entry.kernels.values() if variant.tuning)
    assert tuning == found[0].tuning


def test_a_field_that_a_later_version_adds_is_ignored():
    content = json.loads((BUNDLE / "manifest.json").read_text())
    for part in content, content["modules"][0], content["operators"][0]["signature"]["inputs"][0]:
        part["note"] = "new"
    assert manifest.parse(sealed(content)) == manifest.read(BUNDLE / "manifest.json")
    line = (FORMAT_1 / "log.jsonl").read_text().partition("\n")[0]
    assert records.parse(line.replace('"given"', '"note": 1, "given"')) == records.parse(line)


def test_every_setting_is_still_accepted():
    for space, settings in json.loads((FORMAT_1 / "settings.json").read_text()).items():
        for name, values in settings.items():
            for value in values:
                assert knobs.problem(getattr(knobs, space), {name: value}) is None


def test_cuda_launches():
    launches = Description.from_json((FORMAT_1 / "launches.json").read_bytes())
    (step,) = launches.for_sizes({"#axis0": 16385, "factor": 2.0, "bias": 0.5, "@result": 64}).steps
    assert (step.name, step.tasks, step.threads, step.shared_bytes) == ("elementwise_0", 2, 256, 0)
    assert step.parameters == [16385, "x", 2.0, 0.5, True, 64]


@runs_here
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(300, 1003), (4, 7, 33)], ids=["on threads", "strided"])
def test_the_loss(reduction, shape):
    bundled, rng = tvmops.load(BUNDLE).softmax_with_cross_entropy, np.random.default_rng(0)
    logits, weight = rng.normal(size=shape).astype("f"), rng.uniform(1, 2, shape[1]).astype("f")
    labels = rng.integers(shape[1], size=(shape[0], *shape[2:]))
    labels.flat[1] = -7
    options = {"label_smoothing": 0.2, "ignore_index": -7, "reduction": reduction}
    value, gradient = bundled.value_and_grad(
        logits, labels, weight=weight, axis=1, upstream=-0.5, **options
    )
    exact = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = cross_entropy(exact, torch.tensor(labels), torch.tensor(weight).double(), **options)
    (-0.5 * expected.sum()).backward()
    np.testing.assert_allclose(value, expected.detach(), 1e-5)
    np.testing.assert_allclose(gradient, exact.grad, 0, 1e-6 * exact.grad.abs().max().item())
    with pytest.raises(tvmops.InvalidArgumentError, match=r"labels\[1\] is 40"):
        bundled.value_and_grad(X[0], [0, 40, 1])


@runs_here
def test_an_operator_that_broadcasts():
    alpha = np.array([[0.5], [2], [-1]], np.float32)
    np.testing.assert_array_equal(
        tvmops.load(BUNDLE).prelu(X, alpha), np.where(X > 0, X, X * alpha)
    )


@runs_here
def test_a_users_operator():
    picked, chosen = tvmops.load(BUNDLE).picked, X[..., [5, 39]]
    np.testing.assert_allclose(picked(X, [5, 39, 0], form="squared"), 2 * chosen**2, 1e-6)
    _, gradient = picked.value_and_grad(X, [5, 39, 0], factor=3, form="squared", upstream=chosen)
    expected = np.zeros_like(X)
    expected[..., [5, 39]] = 6 * chosen**2
    np.testing.assert_allclose(gradient, expected, 1e-6)
    with pytest.raises(tvmops.InvalidArgumentError, match=r"picks\[1\] is 40, but x has cols = 40"):
        picked(X, [5, 40, 0], form="squared")


@runs_here
def test_its_samples_check_it_with_no_tvm_or_compiler_in_an_awkward_folder(tmp_path):
    folder = shutil.copytree(BUNDLE, tmp_path / "mes noyaux d'été")
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    before = folder.stat().st_mtime_ns  # Permissions do not stop root.
    printed = run_python(
        NO_TVM,
        "sys.modules['tvm_ffi'] = sys.modules['tornado'] = None",
        COMMAND.format(["check", "picked", f"--bundle={folder}"]),
        PATH=tmp_path,
        CC=None,
        LC_ALL="C",
    )
    assert "1 of 1 checks passed" in printed and folder.stat().st_mtime_ns == before


def test_a_saved_model_with_our_criteria():
    model = torch.load(FORMAT_1 / "model.pt", weights_only=False)
    assert (model.loss, model.fused) == (
        tvmops.softmax_with_cross_entropy,
        tvmops.linear_cross_entropy,
    )
    x, labels, matrix = torch.tensor(X[0, :, :3]), torch.tensor([0, 1, 2]), torch.eye(3)
    tables = {"weight": torch.tensor([1.0, 2, 3]), "prior": torch.tensor([0.5, 0.25, 0.25])}
    expected = model.loss(x, labels, **tables, ignore_index=1, label_smoothing=0.1, z_loss=0.01)
    assert model["plain"](x, labels) == expected
    expected = model.loss(x, labels, label_smoothing=0.1, reduction="sum", softcap=5.0)
    torch.testing.assert_close(model["linear"](x, matrix, labels), expected)
