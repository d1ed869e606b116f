"""Arrays as users have them, and what a call allocates."""

import tracemalloc

import numpy as np
import pytest
from layouts import LAYOUTS, WRITEABLE, memory_mapped, read_only
from losses import BOTH, FULL_SOFT, HARD, SOFT, Kind, assert_same_bits, assert_within
from processes import run_python

from tvmops import softmax_with_cross_entropy as loss

LARGE = [((64, 8192), -1), ((4, 1 << 17), -1), ((4, 128, 1024), 1), ((16384, 40), -1)]


@pytest.mark.parametrize("dtype", [*np.typecodes["AllInteger"], ">i2", ">u4", ">i8", ">u8"])
def test_labels_of_any_integer_type(dtype):
    logits, labels = HARD.inputs((9, 100)).values()
    labels[2] = 127
    assert_same_bits(
        loss.value_and_grad(logits, labels.astype(dtype), ignore_index=127),
        loss.value_and_grad(logits, labels, ignore_index=127),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_every_input(layout):
    inputs, options = FULL_SOFT.inputs((3, 17, 5), 1), {"axis": 1, "softcap": 8.0, "wrt": (0, 1)}
    odd = {name: layout(array) for name, array in inputs.items()}
    expected = loss.value_and_grad(**inputs, **options)
    assert_same_bits(loss.value_and_grad(**odd, **options), expected)
    assert_same_bits(loss.vjp(**odd, **options)[1](1.0), expected[1])


@pytest.mark.parametrize("kind", [HARD, SOFT, Kind("bfloat16", None, BOTH)], ids=str)
def test_broadcast_inputs(kind):
    views = {n: np.broadcast_to(a[:1], a.shape) for n, a in kind.inputs((9, 33)).items()}
    copies = {name: view.copy() for name, view in views.items()}
    assert_same_bits(loss.value_and_grad(**views), loss.value_and_grad(**copies))


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5)])
def test_nested_lists(shape):
    inputs = Kind("float64", None, BOTH, True).inputs(shape)
    lists = {name: array.tolist() for name, array in inputs.items()}
    assert_same_bits(
        loss.value_and_grad(**lists, softcap=8.0), loss.value_and_grad(**inputs, softcap=8.0)
    )


def test_an_empty_list_of_labels():
    assert loss(np.zeros((0, 5), np.float32), []) == 0


def test_offsets_are_64_bit(tmp_path):
    """The file is sparse, and only the last row, which starts past element 2**32, is read."""
    rows, classes = (1 << 16) + 2, 1 << 16
    logits = np.memmap(tmp_path / "logits", np.float16, "w+", shape=(rows, classes))
    (tmp_path / "logits").unlink()
    labels = np.full(rows, -100)
    logits[-1, -1], labels[-1] = 10, classes - 1
    assert_within(loss(logits, labels), np.log(classes - 1 + np.exp(10)) - 10, 1e-5)


def peak_bytes(call):
    call()  # Compiling is not part of the count.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("shape", "axis"), LARGE)
@pytest.mark.parametrize("kind", [HARD, Kind("float16"), Kind("bfloat16", "float32")], ids=str)
@pytest.mark.parametrize("layout", [np.copy, read_only, memory_mapped])
def test_a_clean_array_is_not_copied(kind, shape, axis, layout):
    inputs = {name: layout(array) for name, array in kind.inputs(shape, axis).items()}
    size, out = inputs["logits"].nbytes, np.empty(shape, inputs["logits"].dtype)
    assert peak_bytes(lambda: loss(**inputs, axis=axis)) < 0.05 * size
    assert peak_bytes(lambda: loss.vjp(**inputs, axis=axis)) < 0.05 * size
    assert peak_bytes(lambda: loss.value_and_grad(**inputs, axis=axis, out=out)) < 0.05 * size
    assert size <= peak_bytes(lambda: loss.value_and_grad(**inputs, axis=axis)) < 1.05 * size


@pytest.mark.parametrize("layout", WRITEABLE)
def test_another_array_is_copied_once(layout):
    logits, labels = HARD.inputs((64, 8192)).values()
    odd, size = layout(logits), logits.nbytes
    assert peak_bytes(lambda: loss(odd, labels)) < 1.05 * size
    assert peak_bytes(lambda: loss.value_and_grad(odd, labels)) < 2.05 * size
    assert peak_bytes(lambda: loss.value_and_grad(odd, labels, out=odd)) < 1.05 * size


def test_the_kernel_itself_takes_nothing_of_the_logits_size():
    """tracemalloc does not see a kernel's own memory, but the process's high-water mark does."""
    run_python(
        """
        import numpy as np
        from pathlib import Path
        from tvmops import softmax_with_cross_entropy as loss

        def high_water():
            status = Path("/proc/self/status").read_text()
            return 1024 * int(status.partition("VmHWM:")[2].split()[0])

        loss.value_and_grad(np.zeros((2, 2), np.float32), [0, 1])
        memory = np.ones(1 << 24, np.float32)
        before = high_water()
        for shape in (512, -1), (2, -1), (4, 64, -1), (-1, 32):
            logits = memory.reshape(shape)
            loss.value_and_grad(logits, np.zeros(logits[:, 0].shape, int), axis=1, out=logits)
            assert high_water() - before < memory.nbytes / 4, (shape, high_water() - before)
        """,
        TVMOPS_NUM_THREADS=2,
    )
