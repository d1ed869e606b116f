"""An export's functions, called through tvm-ffi beside Python's."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from exported_operators import AWKWARD
from exporting import LOSS, SMALL, Twin, every_kind, exported, halves, lent

import tvmops

BFLOAT16 = ml_dtypes.bfloat16


def floats(*shape, dtype=np.float32):
    return np.array(np.random.default_rng([0, *shape]).normal(size=shape), dtype)


def ids(below, *shape, dtype=np.int64):
    return np.array(np.random.default_rng([1, *shape]).integers(below, size=shape), dtype)


def twin(name):
    return Twin(every_kind(), name)


X, Y, W = floats(6, 10), ids(10, 6), np.abs(floats(10))
CUBE, KEEP = floats(2, 3, 4, 10), ids(2, 6).astype(bool)
PROBS = np.abs(floats(2, 10, 3)) / 9
GOOD = [
    (LOSS, (X, Y), {}),
    (LOSS, (X, Y[:, None]), {"reduction": "none", "ignore_index": int(Y[0])}),
    (LOSS, (X, Y, W), {"label_smoothing": 0.1, "reduction": "sum"}),
    (LOSS, (X, Y, None, W / W.sum()), {"label_smoothing": 0.1}),
    (LOSS, (floats(3, 5000), ids(9, 3)), {"softcap": 3, "label_smoothing": 0.5}),
    (LOSS, (X, np.abs(X)), {"z_loss": 0.1}),
    (LOSS, (CUBE, ids(3, 2, 4, 10)), {"axis": 1, "reduction": "none"}),
    (LOSS, (CUBE[:, 1:, :-1], ids(10, 2, 2, 3)), {}),
    (LOSS, (floats(0, 10), ids(10, 0)), {"reduction": "sum"}),
    (LOSS, (floats(300, 4099), ids(10, 300)), {}),
    ("cross_entropy_from_probs", (PROBS, ids(10, 2, 3)), {"axis": -2}),
    ("softmax", (CUBE[::-1],), {"axis": 2}),
    ("softmax", (W,), {}),
    ("label_smooth", (X, W[None]), {"epsilon": 0.3}),
    ("label_smooth", (X,), {}),
    ("clip", (CUBE,), {"low": -1, "high": 0.5}),
    ("prelu", (CUBE, floats(3, 1, 1)), {}),
    ("prelu", (CUBE, floats(2, 1, 4, 1)), {}),
    ("prelu", (floats(), floats()), {}),
    ("rms_norm", (CUBE.transpose(2, 0, 1, 3), W), {"eps": 0.5}),
    ("rms_norm", (CUBE.transpose(2, 1, 0, 3), W), {}),
    ("rms_norm", (np.broadcast_to(W, (4, 10)), W), {}),
    ("rms_norm", (floats(3, 0), floats(0)), {}),
    ("linear_gelu", (floats(2, 70, 33), floats(50, 40)[:, :33], floats(50)), {}),
    ("add_and_sum", (X, -2 * X, KEEP), {}),
    ("momentum", (CUBE, CUBE + 1, CUBE * 2), {"rate": 0.25}),
    ("picked", (X, Y), {}),
    ("picked", (X, Y.astype(np.int8)), {}),
    ("pooled", (floats(4, 12),), {"width": 3}),
    ("awkward", (floats(6, 3),), {"new": 2}),
    ("awkward", (floats(6, 3), floats(6)), {"result": 2.5}),
]


@pytest.mark.parametrize(("name", "inputs", "options"), GOOD)
def test_the_same_bits_as_python(bundle_folder, name, inputs, options):
    both = twin(name)  # As in a bundle, a table that the loss is not given may get a stand-in.
    both.python = getattr(tvmops.load(bundle_folder), name, both.python)
    both.assert_alike(*inputs, **options)


@pytest.mark.parametrize("upstream", [None, floats(), np.broadcast_to(floats(), (6, 10))])
def test_an_upstream_that_is_one_number(upstream):
    twin("rms_norm").assert_alike(X, W, upstream=[upstream])
    twin("add_and_sum").assert_alike(X, X, KEEP, upstream=[upstream, floats(6), None])


@pytest.mark.parametrize("upstream", [None, floats(6, 10, dtype=BFLOAT16), floats(6, 10)])
@pytest.mark.parametrize("gain", [np.float32, BFLOAT16])
def test_mixed_precision(gain, upstream):
    Twin(halves(), "rms_norm").assert_alike(X.astype(BFLOAT16), W.astype(gain), upstream=[upstream])


@pytest.mark.thorough
@pytest.mark.parametrize("mask", [None, floats(9), ids(2, 2, 1, 7, 9).astype(bool)])
def test_attention(mask):
    attention = Twin(exported("attention", "attention", *SMALL), "attention")
    q, k = floats(2, 7, 4, 16).transpose(0, 2, 1, 3), floats(2, 2, 9, 16)
    attention.assert_alike(q, k, k + 1, mask)
    attention.assert_alike(q, k, k + 1, mask, causal=True, window=3, scale=0.5, softcap=2.0)


def changed(array, at, value):
    (array := array.copy())[at] = value
    return array


BAD = [
    (LOSS, (X, changed(Y, 4, 10)), {}, ()),
    (LOSS, (CUBE, changed(ids(3, 2, 4, 10), (1, 2, 3), -1)), {"axis": 1}, ()),
    (LOSS, (X, Y[:5]), {}, ()),
    (LOSS, (X, ids(2, 6, 10)), {}, ()),
    (LOSS, (X, floats(6)), {}, ()),
    (LOSS, (X, Y, floats(9)), {}, ()),
    (LOSS, (floats(), Y), {}, ()),
    (LOSS, (X, Y), {"axis": 2}, ()),
    (LOSS, (X, Y), {"axis": 1.5}, None),
    (LOSS, (X, Y), {"reduction": 7}, ()),
    (LOSS, (X, Y), {"label_smoothing": 1.5}, ()),
    (LOSS, (X, Y), {"label_smoothing": float("nan")}, ()),
    (LOSS, (X, Y), {"softcap": True}, ()),
    (
        "cross_entropy_from_probs",
        (changed(PROBS, (1, 7, 2), 1.5), np.full((2, 3), 7)),
        {"axis": 1},
        (),
    ),
    ("clip", (X,), {"low": 1.5, "high": 0.5}, X.shape),
    ("prelu", (X, floats(6)), {}, X.shape),
    ("rms_norm", (X, floats(9)), {}, X.shape),
    ("rms_norm", (floats(), W), {}, ()),
    ("rms_norm", (X, X), {}, X.shape),
    ("rms_norm", (Y, W), {}, X.shape),
    ("picked", (CUBE, Y), {}, Y.shape),
    ("picked", (X, changed(Y, 2, -3).astype(np.int8)), {}, Y.shape),
    ("picked", (floats(6, 0), Y), {}, Y.shape),
    ("next_to", (W, np.array([0, 9])), {}, (2,)),
    ("pooled", (floats(4, 12),), {"width": 5}, (4, 2)),
    ("pooled", (floats(4, 12),), {"width": 0}, (4, 0)),
    ("awkward", (floats(6, 4),), {}, (5, 3)),
    ("awkward", (floats(5, 3),), {}, (4, 3)),
    ("awkward", (floats(6, 3),), {"new": 2**31}, (4, 3)),
    ("awkward", (floats(6, 3),), {"new": 3}, None),
]


@pytest.mark.parametrize(("name", "inputs", "options", "shape"), BAD)
def test_a_bad_call_gets_pythons_message_and_writes_nothing(name, inputs, options, shape):
    """With no `shape`, Python's message goes on for longer."""
    both, out = twin(name), np.full(shape or (), 7, np.float32)
    with pytest.raises(tvmops.InvalidArgumentError) as expected:
        both.python(**both.named(inputs), **options)
    with pytest.raises(ValueError) as found:
        both.call(inputs, options, [out])
    ours, theirs = str(found.value), str(expected.value)
    assert ours == theirs if shape is not None else theirs.startswith(ours[:-1])
    assert (out == 7).all()


def test_a_users_text_stays_text():
    with pytest.raises(ValueError, match=re.escape(AWKWARD)):
        twin("awkward").call([floats(5, 3)], {}, [floats(4, 3)])


def refusals():
    out, x, wide = np.zeros_like(X), X.copy(), np.zeros((6, 20), np.float32)
    norm, grad = "rms_norm", "rms_norm_grad"
    odd = np.zeros(241, np.uint8)[1:].view(np.float32).reshape(6, 10)
    return [
        (norm, (X, W, 1e-6), r"it takes 4 arguments, but is given 3.*rms_norm\(x, gain, eps, res"),
        (norm, (X, None, 1e-6, out), "gain is missing"),
        (norm, (X, W, 1e-6, None), "result is missing"),
        (norm, (X, 2.0, 1e-6, out), "argument 2 of 4 is 2.0, but must be an array"),
        (norm, (X, W, W, out), "eps is an array or another object, but must be a number"),
        (norm, (X, W, "a rather long text", out), 'eps is "a rather long text"'),
        (norm, (X, W, 1e-6, out[:5]), r"result is float32 with shape \(5, 10\), but must be"),
        (norm, (X, W, 1e-6, out.astype(float)), "result is float64.*must be float32"),
        (norm, (X, W, 1e-6, wide[:, :10]), r"strides \(20, 1\), but must be dense"),
        (norm, (wide[:, ::2], W, 1e-6, out), "x has .* its last axis must be dense"),
        (norm, (odd, W, 1e-6, out), "x is misaligned"),
        (norm, (x[:5], W, 1e-6, x[1:]), "result overlaps x"),
        (
            norm,
            (X.astype(float), W, 1e-6, out),
            r"has \(float32\), or export with `--dtype float64`",
        ),
        (
            norm,
            (X, W.astype(np.float16), 1e-6, out),
            "to float32, or export with `--with gain:float16`",
        ),
        (grad, (X, W, 1e-6, X, None, None), "every gradient is None"),
        (grad, (X, W, 1e-6, X[:5], out, None), r"upstream is float32 with shape \(5, 10\)"),
        (
            grad,
            (X, W, 1e-6, X.astype(float), out, None),
            "upstream is float64, but must be float32",
        ),
        (grad, (X, W, 1e-6, out, out, None), "d_x overlaps upstream"),
        (grad, (x, W, 1e-6, None, x, None), "d_x overlaps x"),
        (grad, (X, W, 1e-6, None, out, out[0]), "d_gain overlaps d_x"),
        ("picked", (X, Y.astype(np.int32), floats(6)), "--with picks:int32"),
        (LOSS, (X, X.astype("e"), None, None, 0, 0, "sum", 1, 0, None, floats()), "it to float32"),
        ("prelu", (W, X, out), "x must have the result's shape"),
        ("momentum", (X, X, X, 0.5, out, out), "result1 overlaps result0"),
        (
            f"{LOSS}_grad",
            (X, Y, None, None, 0, 0, "sum", 1, 0, None, None, out, Y),
            "labels is int64",
        ),
    ]


@pytest.mark.parametrize(("name", "arguments", "message"), refusals())
def test_what_python_would_convert_or_allocate_is_refused(name, arguments, message):
    before = [a.copy() for a in arguments if isinstance(a, np.ndarray)]
    with pytest.raises((ValueError, RuntimeError), match=f"^{name}: .*{message}"):
        tvm_ffi.load_module(str(every_kind()))[name](*map(lent, arguments))
    np.testing.assert_equal([a for a in arguments if isinstance(a, np.ndarray)], before)


def test_a_failed_allocation_is_an_error():
    x, d_bias = np.broadcast_to(W, (2**44, 10)), np.full(6, 7, np.float32)
    with pytest.raises(MemoryError, match="linear_gelu_grad: there is not enough memory"):
        twin("linear_gelu").call([x, X, floats(6)], {}, [None, None, None, d_bias], "_grad")
    assert (d_bias == 7).all()


def test_results_may_replace_the_inputs_that_allow_it():
    both, (p, g, m) = twin("momentum"), (X.copy(), X + 1, X * 2)
    expected = both.python(p, g, m)
    both.call([p, g, m], {}, [p, m])
    np.testing.assert_equal((p, m), expected)

    logits = X.copy()
    twin(LOSS).call([logits, Y], {}, [None, logits, None], "_grad")
    np.testing.assert_equal(logits, tvmops.softmax_with_cross_entropy.value_and_grad(X, Y)[1])


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tvm.runtime.tensor])
def test_tvm_calls_it_on_any_librarys_arrays(convert):
    out = convert(np.zeros_like(X))
    tvm.runtime.load_module(str(every_kind()))["softmax"](convert(X), -1, out)
    np.testing.assert_array_equal(np.from_dlpack(out), tvmops.softmax(X))
