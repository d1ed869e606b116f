"""The CUDA C that ships, run on the CPU with its own launch dimensions."""

import json
from pathlib import Path

import numpy as np
import pytest

from tvmops import softmax_with_cross_entropy as loss
from tvmops.artifacts import cache
from tvmops.check.compare import errors
from tvmops.check.emulator import Emulator
from tvmops.check.emulator.traffic import CountingEmulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.samples import make_inputs
from tvmops.runtime.cuda.backends import DeviceArray
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.variant import Variant

GPU, SMALL_GPU = Emulator(), Emulator(shared_limit=1024)
emulated = OnGpu(loss, GPU)
PLAIN = Variant((("logits", "float32"), ("labels", "int64")), (), ("logits",))
SHAPES = {
    "team_rows": [
        ((131, 1), -1),
        ((70, 10), -1),
        ((9, 129), -1),
        ((5, 2051), -1),
        ((3, 20001), -1),
    ],
    "huge_rows": [((2, 65539), -1)],
    "strided_rows": [((3, 7, 50), 1), ((300, 3), 0), ((2, 65, 2), 1), ((2, 601, 21), 1)],
}
EACH_SHAPE = [(rule, *shape) for rule, shapes in SHAPES.items() for shape in shapes]
ONE_FOR_EACH_RULE = [((5, 2051), -1), ((3, 65539), -1), ((2051, 5), 0)]


def inputs_for(shape, axis=-1, dtype="float32", extra=None):
    inputs = make_inputs(loss, np.random.default_rng(0), shape, dtype, extra or {}, {"axis": axis})
    if inputs["labels"].dtype.kind == "i":
        inputs["labels"].flat[1::4] = -100
    return inputs


def assert_accurate(operator, inputs, **options):
    shares = errors(operator, loss, inputs, options)
    assert max(shares.values()) <= 1, (inputs["logits"].shape, shares)


def launches(rows, classes, inner=1):
    sizes = {"#rows": rows, "#classes": classes, "@inner": inner, SHARED_LIMIT: GPU.shared_limit}
    steps = cache.cuda_kernel(loss, PLAIN, GPU).description.for_sizes(sizes).steps
    return [step for step in steps if not step.name.startswith("totals")]


def test_each_shape_reaches_its_rule():
    for rule, shape, axis in EACH_SHAPE:
        steps = launches(
            int(np.prod(shape)) // shape[axis], shape[axis], int(np.prod(shape[axis:][1:]))
        )
        assert {step.name.rpartition("_")[0] for step in steps} == {rule}, shape


@pytest.mark.parametrize(
    ("classes", "rows_per_block", "threads"),
    [
        (4, 128, 128),
        (10, 32, 128),
        (1000, 4, 128),
        (8192, 1, 256),
        (50257, 1, 512),
        (128256, 1, 512),
    ],
)
def test_one_launch_with_blocks_sized_by_the_row(classes, rows_per_block, threads):
    (step,) = launches(8192, classes)
    assert (step.tasks, step.threads) == (8192 // rows_per_block, threads)
    assert bool(step.shared_bytes) == (4 * classes < GPU.shared_limit)


def test_a_long_strided_row_gets_a_team():
    (step,) = launches(8 * 512, 50257, inner=512)
    assert (step.tasks, step.threads) == (256, 512)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("soft", [False, True])
def test_each_rule_type_and_kind_of_label(dtype, soft):
    for _, shape, axis in EACH_SHAPE:
        inputs = inputs_for(shape, axis, dtype, {"labels": dtype} if soft else {})
        assert_accurate(emulated, inputs, axis=axis, label_smoothing=0.1, z_loss=1e-3)


@pytest.mark.parametrize("labels", ["int64", "float32"])
def test_every_option_with_mixed_types(labels):
    for _, shape, axis in EACH_SHAPE:
        inputs = inputs_for(
            shape, axis, "bfloat16", {"labels": labels, "weight": None, "prior": None}
        )
        assert_accurate(
            emulated, inputs, axis=axis, label_smoothing=0.2, softcap=4.0, reduction="none"
        )


def spoiled(name, row):
    """Change one row in a way that tests the running maximum."""
    count = len(row)
    match name:
        case "ascending":
            row[:] = np.linspace(-1, 1, count)
        case "steeply ascending":
            row[:] = np.linspace(-200, 200, count)
        case "all equal":
            row[:] = 1e7
        case "one dominant":
            row[-1] = 25
        case "masked but for the end":
            row[:-2] = -np.inf
        case "lowest number":
            row[:-2] = np.finfo(np.float32).min
        case "only masked":
            row[:] = -np.inf
        case "NaN" | "inf":
            row[count // 2] = float(name)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize(
    "name",
    [
        "ascending",
        "steeply ascending",
        "all equal",
        "one dominant",
        "masked but for the end",
        "lowest number",
        "only masked",
        "NaN",
        "inf",
    ],
)
def test_hard_rows(name, softcap):
    for shape, axis in ONE_FOR_EACH_RULE:
        inputs = inputs_for(shape, axis)
        spoiled(name, np.moveaxis(inputs["logits"], axis, -1)[0])
        inputs["labels"][0] = shape[axis] - 1
        for smoothing in (0.0, 0.1):
            options = {"softcap": softcap, "label_smoothing": smoothing, "reduction": "none"}
            assert_accurate(emulated, inputs, axis=axis, **options)


def test_the_reported_cases():
    for case in json.loads((Path(__file__).parents[2] / "ops" / "cases.json").read_text()):
        options, labels = dict(case["options"]), np.array(case["labels"])
        options |= {
            k: np.array(options[k], case["dtype"]) for k in ("prior", "upstream") if k in options
        }
        labels = labels.astype(case["dtype"]) if labels.dtype.kind == "f" else labels
        logits = np.array(case["logits"], object).astype(float).astype(case["dtype"])
        value, gradient = emulated.value_and_grad(logits, labels, **options)
        np.testing.assert_allclose(value, case["loss"], rtol=1e-5, err_msg=case["case"])
        np.testing.assert_allclose(gradient, case["d_logits"], rtol=2e-5, err_msg=case["case"])


@pytest.mark.parametrize("label", [-1, 2**40, -(2**63)])
def test_a_bad_label_gives_nan_in_its_row_alone(label):
    for shape, axis in ONE_FOR_EACH_RULE:
        inputs = inputs_for(shape, axis, extra={"weight": None})
        expected = emulated.value_and_grad(**inputs, axis=axis, reduction="none")
        inputs["labels"][0] = label
        found = emulated.value_and_grad(**inputs, axis=axis, reduction="none")
        for ours, good in zip(found, expected, strict=True):
            ours, good = (np.moveaxis(a, axis, -1) if a.ndim == 2 else a for a in (ours, good))
            assert np.isnan(ours[0]).all()
            np.testing.assert_array_equal(ours[1:], good[1:])
        assert np.isnan(emulated.value_and_grad(**inputs, axis=axis)[0])


def shifted(host, elements):
    """Return a copy that starts some elements past an aligned address, and its surroundings."""
    padded = np.concatenate(
        [np.full(elements, 7, host.dtype), host.ravel(), np.full(16, 7, host.dtype)]
    )
    whole, view = DeviceArray.upload(GPU, padded), DeviceArray(GPU, host.shape, host.dtype)
    view.address = whole.address + elements * host.itemsize
    return view, whole


@pytest.mark.parametrize(("dtype", "extra"), [("float32", {}), ("float16", {"labels": "float16"})])
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_misaligned_views_and_results_in_place(dtype, extra, shift):
    for _, shape, axis in EACH_SHAPE:
        inputs = inputs_for(shape, axis, dtype, extra)
        expected = loss.value_and_grad(**inputs, axis=axis, reduction="sum")
        logits, whole = shifted(inputs["logits"], shift)
        labels = DeviceArray.upload(GPU, inputs["labels"])
        value, gradient = loss.value_and_grad(logits, labels, axis=axis, reduction="sum")
        np.testing.assert_allclose(value.download(), expected[0], rtol=1e-5)
        np.testing.assert_allclose(gradient.download(), expected[1], rtol=1e-3, atol=2e-7)
        again, _ = loss.value_and_grad(logits, labels, axis=axis, reduction="sum", out=logits)
        np.testing.assert_array_equal(again.download(), value.download())
        np.testing.assert_array_equal(logits.download(), gradient.download())
        assert (whole.download()[:shift] == 7).all()
        assert (whole.download()[-16:] == 7).all()


@pytest.mark.parametrize(
    ("gpu", "classes", "reads"),
    [(GPU, 1001, 1), (GPU, 50257, 1), (SMALL_GPU, 50257, 2), (GPU, 65539, 2)],
)
def test_a_row_is_read_once_if_it_fits_and_else_twice(gpu, classes, reads):
    inputs, gpu = inputs_for((3, classes)), CountingEmulator(gpu.shared_limit)  # A row is ignored.
    logits, labels = (DeviceArray.upload(gpu, array) for array in inputs.values())
    gradient = loss.value_and_grad(logits, labels)[1].download()
    places = np.concatenate([launch.loads for launch in gpu.launches]) - logits.address
    count = ((places >= 0) & (places < logits.nbytes)).sum()
    assert 0.99 * reads <= 16 * count / (2 * 4 * classes) <= reads
    np.testing.assert_array_equal(gradient, emulated.value_and_grad(**inputs)[1])


def test_a_mean_over_many_rows():
    assert_accurate(emulated, inputs_for((40001, 2)))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)])
def test_empty_inputs(shape):
    value, gradient = emulated.value_and_grad(**inputs_for(shape))
    assert value == 0
    assert gradient.shape == shape
