"""Operators on JAX's arrays, against the plain formulas under the same transformations."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from declaring import normal, over
from jax.test_util import check_grads
from processes import run_python
from typed_operators import add_and_sum, picked

import tvmops
from tvmops import te

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from gallery_sizes import SIZES, STEPS, operator_of, small_inputs

loss = tvmops.softmax_with_cross_entropy


def array(*shape, seed=0):
    return jnp.asarray(normal(*shape, seed=seed))


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array) and (ours.shape, ours.dtype) == (
            theirs.shape,
            theirs.dtype,
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@tvmops.operator(x="*rows cols", gain="cols")
def norm(x, gain):
    total = te.compute(x.shape[:1], lambda r: over(te.sum, x.shape[1], lambda c: x[r, c] * x[r, c]))
    return te.compute(x.shape, lambda r, c: te.tanh(x[r, c] * te.rsqrt(total[r] + 1) * gain[c]))


def plain_norm(x, gain):
    return jnp.tanh(x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1) * gain)


def plain_loss(x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], -1).mean()


def total(f):
    return lambda *arrays: (f(*arrays) ** 2).sum()


def scanned(f):
    return lambda x, gain: jax.lax.scan(lambda h, _: (f(h, gain), None), x, length=3)[0]


def transposed_batch(f):
    def transformed(x, gain):
        linear = jax.vmap(jax.linearize(lambda z: f(z, gain), x)[1])
        return jax.linear_transpose(linear, x[None])(x[None])

    return transformed


TRANSFORMS = {
    "eager": lambda f: f,
    "grad": lambda f: jax.jit(jax.grad(total(f), (0, 1))),
    "jvp": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "per-sample": lambda f: jax.jit(jax.vmap(jax.grad(total(f), 1), (1, None))),
    "scan and checkpoint": lambda f: jax.grad(total(scanned(jax.checkpoint(f))), (0, 1)),
    "hessian": lambda f: jax.jit(jax.hessian(total(f))),
    "reverse twice": lambda f: jax.grad(total(jax.grad(total(f))), (0, 1)),
    "transposed batch": transposed_batch,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation(name):
    x, gain = array(3, 3), array(3)
    assert_close(TRANSFORMS[name](norm)(x, gain), TRANSFORMS[name](plain_norm)(x, gain))


def test_the_loss_is_one_native_call_each_way(bundle_folder):
    x, labels = array(4, 7), jnp.array([0, 6, 2, 2])
    expected = jax.value_and_grad(plain_loss)(x, labels)
    for op in loss, tvmops.load(bundle_folder).softmax_with_cross_entropy:
        assert_close(jax.jit(op.value_and_grad)(x, labels), expected)
        assert_close(jax.value_and_grad(op)(x, labels), expected)
    assert_close(loss.value_and_grad(x, [0, 6, 2, 2]), expected)
    text = (step := jax.jit(jax.value_and_grad(loss))).lower(x, labels).as_text()
    assert text.count("custom_call @tvmops") == text.count("custom_call") == 2
    assert_close(step(x, labels), expected)
    assert_close(step(x, labels.at[0].set(-100))[0], plain_loss(x[1:], labels[1:]))
    with pytest.raises(Exception, match="a label, index or probability is out of range"):
        step(x, labels + 1)[0].block_until_ready()
    with pytest.raises(tvmops.InvalidArgumentError, match="needs shape"):
        step(x, labels[1:])
    with pytest.raises(tvmops.InvalidArgumentError, match="does not fit JAX's int32"):
        loss(x, np.array([0, 0, 0, 2**32]))


def test_the_jvp_method():
    x, gain = array(3, 3), array(3)
    found = jax.jit(lambda *arrays: norm.jvp(*arrays, tangent=arrays, wrt=(0, 1)))(x, gain)
    assert_close(found, jax.jvp(plain_norm, (x, gain), (x, gain)))


def test_tuples_integers_and_empty_arrays():
    x, keep = array(2, 5), jnp.array([True, False])
    expected = add_and_sum._parts["jax"](jax, x, x, keep)
    assert_close(jax.jit(add_and_sum)(x, x, keep), expected)
    assert_close(jax.grad(lambda z: add_and_sum(z, x, keep)[1].sum())(x), 2 * expected[0])
    assert_close(picked(x, jnp.array([4, 0])), x[(0, 1), (4, 0)])
    assert_close(picked(x[:0], jnp.zeros(0, int)), x[:0, 0])
    signs = tvmops.transform(lambda a: te.if_then_else(a > 0, 1, -7), x)
    assert_close(signs, jnp.where(x > 0, 1, -7))


def test_a_first_derivative_needs_no_tangent():
    @tvmops.operator(x="n")
    def clipped(x):
        return te.compute(x.shape, lambda i: x[i])

    clipped.gradient(lambda u, x: {"x": te.compute(x.shape, lambda i: te.min(u[i], 1.0))})
    assert_close(jax.grad(total(clipped))(jnp.array([0.25, 3])), jnp.array([0.5, 1]))


SHARDED = """
import jax, tvmops
from jax.sharding import Mesh, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
x, w = jax.numpy.arange(1.0, 5.0).reshape(2, 2), jax.numpy.ones(2)
def on_each(f, out):
    return jax.shard_map(f, mesh=Mesh(jax.devices(), "d"), in_specs=(P("d"), P()), out_specs=out)
def times(a, b):
    return tvmops.transform(lambda a, b: a * b, a, b)
print(on_each(jax.grad(lambda a, b: times(a, b).sum(), 1), P())(x, w))
print(jax.jit(jax.grad(lambda a, b: on_each(times, P("d"))(a, b).sum(), 1))(x, w))
"""


def test_shard_map_adds_up_a_shared_inputs_gradient():
    assert run_python(SHARDED).splitlines() == ["[4. 6.]"] * 2


def test_functions_that_differ_are_not_confused():
    x = array(3)
    for scale in 2.0, 3.0:
        assert_close(tvmops.transform(lambda a, k=scale: a * k, x), x * scale)

    def looped(y):
        for k in 2.0, 3.0:
            y = tvmops.transform(lambda a: a * k, y)  # noqa: B023
        return y

    assert_close(looped(x), x * 6)
    with pytest.raises(tvmops.UnsupportedError, match="has changed since it was called"):
        jax.jit(looped)(x)


def test_beside_numpy_it_is_read_as_numpy():
    x, out = array(2, 5), np.zeros((2, 5), np.float32)
    assert tvmops.softmax(x, out=out) is out
    assert_close(jnp.asarray(out), jax.nn.softmax(x))
    assert tvmops.transform(lambda a: a * 2.0, x, out=out) is out
    assert_close(jnp.asarray(out), 2 * x)
    assert loss.value_and_grad(logits=x, labels=[0, 1], out=out)[1] is out
    assert_close(jnp.asarray(out), jax.grad(plain_loss)(x, jnp.array([0, 1])))
    assert type(loss(out, jnp.array([0, 1]))) is np.float32


@pytest.mark.thorough
def test_the_fused_head():
    hidden, matrix, labels = array(4, 3), array(7, 3), jnp.array([0, 6, 2, 2])
    found = jax.jit(jax.hessian(tvmops.linear_cross_entropy))(hidden, matrix, labels)
    assert_close(found, jax.hessian(lambda h: plain_loss(h @ matrix.T, labels))(hidden))


@pytest.mark.thorough
@pytest.mark.parametrize("entry", [entry for entry in SIZES if entry not in STEPS])
def test_the_gallery(entry):
    arrays = small_inputs(entry)
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    with jax.enable_x64():
        operator = partial(
            operator_of(entry), **{n: x for n, x in arrays.items() if n not in floats}
        )

        def function(own):  # `check_grads` takes no result of integers.
            results = jax.tree.leaves(operator(**jax.tree.map(jnp.asarray, own)))
            return [result for result in results if result.dtype.kind == "f"]

        check_grads(function, (floats,), 2, eps=1e-6)
