"""Calls that return a tuple, and inputs of bools and narrow integers."""

import numpy as np
import pytest
from declaring import assert_close, normal
from ml_dtypes import bfloat16
from operators import CHAINS
from typed_operators import add_and_sum, exact, picked

import tvmops
from tvmops import InvalidArgumentError, te
from tvmops.frontend.variants import variants
from tvmops.ops import BUILT_IN
from tvmops.runtime.arrays import HOST
from tvmops.runtime.variant import declared_spec

X, SKIP, KEEP = normal(5, 19), normal(5, 19, seed=1), np.array([True, False, True, True, False])
TOTAL = exact(X, SKIP, KEEP)[0]


def test_results_and_upstreams(on_target):
    op, mask = on_target(add_and_sum), KEEP[:, None]
    for found, expected in zip(op(X, SKIP, KEEP), exact(X, SKIP, KEEP), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected)
    _, pullback = op.vjp(X, SKIP, KEEP)
    for upstream, expected in (
        (None, mask * (1 + 2 * TOTAL)),
        ((SKIP, None, None), mask * SKIP),
        ((None, X[:, 0], None), 2 * TOTAL * X[:, :1]),
        ((2.0, 3, None), mask * (2 + 6 * TOTAL)),
        ((None, None, None), 0 * X),
    ):
        assert_close(op.value_and_grad(X, SKIP, KEEP, upstream=upstream)[1], expected)
        assert_close(pullback(upstream), expected)


def test_an_unused_result_adds_nothing_even_if_it_is_infinite(on_target):
    x = np.full_like(X, np.inf)
    _, gradient = on_target(add_and_sum).value_and_grad(x, SKIP, KEEP, upstream=(1.0, None, None))
    assert_close(gradient, KEEP[:, None] + 0 * X)


@pytest.mark.parametrize("upstream", [(), (X,), (X, None, None, None), X, 1.0])
def test_a_wrong_number_of_upstreams(upstream):
    out = np.zeros_like(X)
    with pytest.raises(InvalidArgumentError, match=r"^add_and_sum: upstream .* tuple of 3"):
        add_and_sum.value_and_grad(X, SKIP, KEEP, upstream=upstream, out=out)
    assert not out.any()


def test_a_tuple_of_numbers_is_still_one_results_upstream():
    _, gradient = picked.value_and_grad(X[:2], [0, 0], upstream=(2.0, 3.0))
    assert_close(gradient[:, 0], [2, 3])


def test_only_a_result_of_the_leaders_type_widens_its_upstream():
    arrays = X.astype(bfloat16), SKIP.astype(bfloat16), KEEP
    assert [r.dtype.name for r in add_and_sum(*arrays)] == ["bfloat16", "float32", "int8"]
    narrow, single = np.dtype(bfloat16), np.dtype("float32")
    for types, wide in ((narrow, single, None), False), ((single, single, None), True):
        assert add_and_sum._plan(HOST, arrays, (0,), {}, types).variant.wide_upstream == wide


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64"])
def test_narrow_integers_are_read_where_they_lie(on_target, dtype):
    picks = np.array([0, 18, 3, 3, 7], dtype)
    assert_close(on_target(picked)(X, picks), X[range(5), picks])
    read = picked._plan(HOST, (X, picks), (), {}).inputs[1].dtype
    assert read == ("int64" if dtype == "uint64" else dtype)


def test_a_mask_must_be_bool_and_has_no_gradient():
    assert_close(add_and_sum(X, SKIP, KEEP.tolist())[0], TOTAL)
    with pytest.raises(InvalidArgumentError, match="keep is int64, but must be bool"):
        add_and_sum(X, SKIP, KEEP.astype(int))
    with pytest.raises(InvalidArgumentError, match="keep, which holds bools"):
        add_and_sum.value_and_grad(X, SKIP, KEEP, wrt="keep")


def test_transform_of_any_types(on_target):
    def both(keep, count, x):
        return te.if_then_else(keep, x * count, 0.0), count + 1

    op, counts = on_target(tvmops.transform._operator(both, 3)), np.arange(19, dtype=np.int8)
    (value, more), gradient = op.value_and_grad(KEEP[:, None], counts, X, wrt=2)
    assert_close(value, KEEP[:, None] * X * counts)
    assert_close(gradient, KEEP[:, None] * counts)
    assert more.dtype == np.int64 and (more == counts + 1).all()


def test_transform_with_no_floats():
    counts = np.arange(4, dtype=np.uint8)
    assert tvmops.transform(lambda a, k: a * k, counts, 0.5).dtype == np.float32
    assert tvmops.transform(lambda a, k: a * k, counts, 2**40).tolist()[1] == 2**40
    assert tvmops.transform(lambda a, k: a * k, X.astype("f"), 2).dtype == np.float32


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in CHAINS])
def test_a_built_ins_signature_promises_no_more_than_its_trace(name):
    op = BUILT_IN[name]
    for variant in (v for v in variants(op._signature, "bfloat16", {}, {}) if not v.gradients):
        (ours,) = declared_spec(op._signature, variant).results
        (traced,) = op._program(variant).spec.results
        assert ours.dtype == traced.dtype and set(ours.overwrites) <= set(traced.overwrites)
