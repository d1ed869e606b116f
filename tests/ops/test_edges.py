"""The stated results for special values, ignored rows, empty axes and extreme magnitudes."""

import numpy as np
import pytest
from losses import (
    BOTH,
    FULL_HARD,
    FULL_SOFT,
    HARD,
    SOFT,
    STRUCTURES,
    Kind,
    assert_accurate,
    assert_same_bits,
    assert_within,
)
from processes import run_python

from tvmops import softmax_with_cross_entropy as loss

CAPPED, WEIGHTED, DOUBLE = Kind(softcap=True), Kind(tables=("weight",)), Kind("float64")
HALVES = [Kind("float16"), Kind("bfloat16", None, BOTH)]
each_structure = pytest.mark.parametrize(("shape", "axis"), STRUCTURES.values(), ids=STRUCTURES)


def kinds(*chosen):
    return pytest.mark.parametrize("kind", chosen, ids=str)


def by_row(array, axis):
    """Return a view with the classes last."""
    return np.moveaxis(array, axis, -1)


def one_row(labels):
    return (1,) * labels.ndim


@each_structure
@kinds(HARD, SOFT, FULL_HARD, FULL_SOFT, DOUBLE, *HALVES)
@pytest.mark.parametrize(
    ("where", "special"),
    [(0, np.nan), (-1, np.nan), (0, np.inf), (-1, np.inf), (..., np.nan), (..., -np.inf)],
)
def test_a_bad_row_has_a_nan_loss_and_spares_the_others(kind, shape, axis, where, special):
    inputs, options = kind.inputs(shape, axis), kind.options | {"axis": axis, "reduction": "none"}
    wrt = ("logits", "labels") if kind.soft else ("logits",)
    expected, (expected_gradient, *_) = loss.value_and_grad(**inputs, **options, wrt=wrt)
    row = one_row(expected)
    by_row(inputs["logits"], axis)[row][where] = special
    value, (gradient, *_) = loss.value_and_grad(**inputs, **options, wrt=wrt)

    others = np.ones(expected.shape, bool)
    others[row] = False
    assert np.isnan(value[row])
    assert np.array_equal(np.isnan(loss(**inputs, **options)), ~others)
    assert np.isnan(loss(**inputs, **options | {"reduction": "mean"}))
    assert_same_bits(value[others], expected[others])
    assert_same_bits(by_row(gradient, axis)[others], by_row(expected_gradient, axis)[others])


@each_structure
@kinds(HARD, FULL_HARD, DOUBLE, *HALVES)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_an_ignored_row_gives_zeros_whatever_it_holds(kind, shape, axis, special):
    inputs = kind.inputs(shape, axis)
    options = kind.options | {"axis": axis, "label_smoothing": 0.1, "z_loss": 0.01}
    inputs["labels"].flat[::2] = -100
    ignored = inputs["labels"] == -100
    expected = loss.value_and_grad(**inputs, **options)
    by_row(inputs["logits"], axis)[ignored] = special
    assert_same_bits(loss.value_and_grad(**inputs, **options), expected)

    upstream = np.where(ignored, special, 1.0)
    value, gradient = loss.value_and_grad(**inputs, **options, reduction="none", upstream=upstream)
    assert np.array_equal(value == 0, ignored)
    assert np.all(by_row(gradient, axis)[ignored] == 0)


@pytest.mark.parametrize("classes", [1024, 1 << 17])
def test_the_logits_of_an_ignored_row_are_not_read(classes):
    run_python(f"""
        import ctypes, mmap, numpy as np
        from tvmops import softmax_with_cross_entropy as loss
        logits = np.frombuffer(mmap.mmap(-1, 4 * 4 * {classes}), np.float32).reshape(4, -1)
        row = ctypes.c_void_p(logits[2].ctypes.data), ctypes.c_size_t(logits[2].nbytes)
        assert ctypes.CDLL(None).mprotect(*row, 0) == 0
        for value in loss(logits, [0, 1, -100, 3]), loss.value_and_grad(logits, [0, 1, -100, 3])[0]:
            assert abs(value / np.log({classes}) - 1) < 1e-5
    """)


def test_nothing_is_read_or_written_outside_the_arrays():
    run_python("""
        import ctypes, mmap, numpy as np, pytest, tvmops
        from losses import FULL_HARD, FULL_SOFT, HARD, STRUCTURES, Kind, assert_same_bits, loss

        def fenced(array, at_end):
            page = mmap.PAGESIZE
            size = -(-array.nbytes // page) * page
            memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
            for offset in 0, page + size:
                fence = ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page)
                assert ctypes.CDLL(None).mprotect(*fence, 0) == 0
            offset = page + (size - array.nbytes) * at_end
            view = np.ndarray(array.shape, array.dtype, memory, offset)
            view[...] = array
            return view

        for kind in HARD, FULL_HARD, Kind("float16"), Kind("float64"), FULL_SOFT:
            for shape, axis in [*STRUCTURES.values(), ((1, 1), -1), ((3, 49), -1), ((65, 3), 0)]:
                for at_end in False, True:
                    inputs, options = kind.inputs(shape, axis), kind.options | {"axis": axis}
                    if not kind.soft:
                        inputs["labels"].flat[1:2] = -100
                    tight = {name: fenced(array, at_end) for name, array in inputs.items()}
                    assert_same_bits(loss(**tight, **options), loss(**inputs, **options))
                    if kind.soft:
                        continue
                    out = fenced(inputs["logits"], at_end)
                    found = loss.value_and_grad(**tight, **options, out=out)
                    assert_same_bits(found, loss.value_and_grad(**inputs, **options))
                    for label in -1, shape[axis]:
                        tight["labels"].flat[:] = label
                        with pytest.raises(tvmops.InvalidArgumentError):
                            loss.value_and_grad(**tight, **options)
    """)


@each_structure
@pytest.mark.parametrize("cause", ["all ignored", "zero weight"])
def test_a_mean_with_a_zero_divisor_is_zero(shape, axis, cause):
    inputs = WEIGHTED.inputs(shape, axis)
    inputs["labels"][...] = -100 if cause == "all ignored" else 3
    inputs["weight"][3] = 0
    options = {"axis": axis, "label_smoothing": 0.1, "z_loss": 0.1}
    value, gradient = loss.value_and_grad(**inputs, **options)
    assert value == loss(**inputs, **options) == 0
    assert np.all(gradient == 0)


def test_a_mean_divides_by_the_weights_and_z_loss_by_the_rows():
    logits, weight = np.zeros((3, 2), np.float32), [1.0, 7.0]
    value = loss(logits, [0, 1, -100], weight=weight, z_loss=0.5)
    assert_within(value, np.log(2) + 0.5 * np.log(2) ** 2, 1e-5)


@each_structure
@kinds(FULL_HARD, FULL_SOFT, Kind(tables=("prior",)), Kind("float64", None, BOTH, True), HALVES[1])
@pytest.mark.parametrize("masked", [slice(0, -2), slice(2, None), slice(0, None, 2)], ids=str)
def test_masked_classes_without_target_mass_add_nothing(kind, shape, axis, masked):
    inputs = kind.inputs(shape, axis)
    by_row(inputs["logits"], axis)[..., masked] = -np.inf
    inputs["prior"][masked] = 0
    if kind.soft:
        by_row(inputs["labels"], axis)[..., masked] = 0
    else:
        inputs["labels"][...] = np.flatnonzero(inputs["prior"])[-1]
    options = kind.options | {"axis": axis, "label_smoothing": 0.2, "z_loss": 1e-3}
    wrt = ("logits", "labels") if kind.soft else ("logits",)
    value, (gradient, *_) = loss.value_and_grad(**inputs, **options, wrt=wrt)
    assert np.isfinite(value)
    assert np.all(by_row(gradient, axis)[..., masked] == 0)
    assert_accurate(inputs, options)


@each_structure
@kinds(HARD, SOFT, CAPPED)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_target_mass_on_a_masked_class_gives_an_infinite_loss(kind, shape, axis, smoothing):
    inputs = kind.inputs(shape, axis)
    if not kind.soft:
        inputs["labels"][...] = 0 if smoothing else 4
    by_row(inputs["logits"], axis)[one_row(inputs["logits"])[1:]][4] = -np.inf
    options = kind.options | {"axis": axis, "label_smoothing": smoothing}
    assert loss(**inputs, **options) == np.inf
    assert np.isinf(loss(**inputs, **options, reduction="none")).sum() == 1
    assert_accurate(inputs, options)


def test_a_zero_weight_on_a_masked_class_adds_nothing():
    logits = np.float32([[0, 0, -np.inf]] * 2)
    value = loss(logits, [0, 2], weight=[1.0, 1.0, 0.0], label_smoothing=0.3, reduction="none")
    assert_within(value, np.log(2) * np.array([0.9, 0.2]), 1e-5)


@each_structure
@kinds(HARD, SOFT, DOUBLE)
@pytest.mark.parametrize("offset", [1e4, -1e4, 2.0**24, -1e30])
def test_large_logits_keep_their_precision(kind, shape, axis, offset):
    inputs = kind.inputs(shape, axis)
    inputs["logits"] += offset
    assert_accurate(inputs, {"axis": axis, "reduction": "none", "label_smoothing": 0.1})


@kinds(HARD, DOUBLE, Kind("float16"))
def test_the_largest_logits_are_not_clipped(kind):
    top = np.finfo(kind.dtype).max
    logits = np.array([[top, top], [top, 0], [-top, -top], [top, -top]], kind.dtype)
    value, gradient = loss.value_and_grad(logits, [0, 1, 1, 0], reduction="none")
    exact = np.array([np.log(2), top, np.log(2), 0])
    assert_within(value, exact, (1e-12 if kind is DOUBLE else 1e-5) * np.maximum(1, exact))
    assert gradient.tolist() == [[-0.5, 0.5], [1, -1], [0.5, -0.5], [0, 0]]


@each_structure
@kinds(CAPPED, Kind("float64", None, BOTH, True))
@pytest.mark.parametrize(
    ("softcap", "scale", "offset"),
    [
        (30.0, 1, 100),
        (30.0, 1, -100),
        (30.0, 30, 0),
        (30.0, 1e4, 0),
        (30.0, 1, -1e30),
        (1e3, 1, 500),
        (1e6, 1, 0),
        (1e-2, 1, 0),
    ],
)
def test_large_logits_under_softcap(kind, shape, axis, softcap, scale, offset):
    inputs = kind.inputs(shape, axis)
    inputs["logits"] = inputs["logits"] * scale + offset
    assert_accurate(inputs, {"axis": axis, "reduction": "none", "softcap": softcap})


@pytest.mark.parametrize("probability", [1e-9, 1e-20, 1e-30])
@pytest.mark.parametrize("classes", [2, 100])
def test_the_gradient_of_an_unlikely_class_is_right(probability, classes):
    logits = np.full((1, classes), np.log(probability), np.float32)
    logits[0, 0] = 0
    exact = np.exp(logits.astype(np.float64))
    exact /= exact.sum()
    assert_within(loss.value_and_grad(logits, [0])[1][:, 1:], exact[:, 1:], 2e-5 * exact[:, 1:])


@each_structure
@kinds(HARD, SOFT, DOUBLE)
def test_sharp_rows(kind, shape, axis):
    inputs = kind.inputs(shape, axis)
    inputs["logits"] *= 4
    assert_accurate(inputs, {"axis": axis, "reduction": "sum"})


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 21, 2), 1), ((2, 1 << 21), 0), ((60001, 50), 1)]
)
@kinds(WEIGHTED, Kind("float64", None, BOTH, True))
def test_the_error_does_not_grow_with_the_rows(kind, shape, axis):
    """Equal rows round the same way each time, which is the worst case for a running sum."""
    inputs, classes = kind.inputs((1, shape[axis])), shape[axis]
    rows = np.prod(shape) // classes
    inputs |= {"logits": np.zeros(shape, kind.dtype), "labels": np.zeros(rows, np.int64)}
    weight, options = float(inputs["weight"][0]), kind.options | {"axis": axis}
    tolerance = 1e-12 if kind.dtype == "float64" else 1e-5
    for reduction, factor in ("mean", 1), ("sum", rows * weight):
        exact = factor * np.log(classes)
        fused, _ = loss.value_and_grad(**inputs, **options, reduction=reduction)
        for value in fused, loss(**inputs, **options, reduction=reduction):
            assert_within(value, exact, tolerance * max(1, exact))


@pytest.mark.parametrize(
    ("shape", "axis"), [((0, 5), 1), ((0, 0), 1), ((3, 0), 1), ((2, 5, 0), 1), ((0, 70000), 1)]
)
@kinds(HARD, SOFT)
def test_empty_axes(kind, shape, axis):
    inputs = kind.inputs(shape, axis)
    for reduction in "mean", "sum", "none":
        value, gradient = loss.value_and_grad(**inputs, axis=axis, reduction=reduction)
        assert value.shape == (shape[:axis] + shape[axis + 1 :] if reduction == "none" else ())
        assert np.all(value == 0)
        assert gradient.shape == shape
