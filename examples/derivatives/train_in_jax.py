"""Trains a small classifier in JAX, with a declared activation, beside the plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np

import tvmops
from tvmops import te


@tvmops.operator(x="*rows cols", bias="cols")
def biased_swish(x, bias):
    return te.compute(x.shape, lambda r, c: (x[r, c] + bias[c]) * te.sigmoid(x[r, c] + bias[c]))


def plain_loss(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()


def train(activation, cross_entropy):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(256, 8)))
    labels = (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0)
    start = [jnp.asarray(rng.normal(size=shape) / 3) for shape in ((8, 32), (32,), (32, 4))]

    def loss(weights):
        return cross_entropy(activation(x @ weights[0], weights[1]) @ weights[2], labels)

    def step(weights, _):
        value, gradients = jax.value_and_grad(loss)(weights)
        return [w - 0.5 * g for w, g in zip(weights, gradients, strict=True)], value

    return jax.jit(lambda weights: jax.lax.scan(step, weights, length=100)[1])(start)


def main():
    losses = train(biased_swish, tvmops.softmax_with_cross_entropy)
    np.testing.assert_allclose(losses, train(lambda x, b: jax.nn.swish(x + b), plain_loss), 1e-3)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
