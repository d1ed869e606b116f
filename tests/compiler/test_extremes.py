"""Values and gradients near the ends of float32: subnormals, overflows and singularities."""

import numpy as np
import pytest
import torch
from declaring import of_rows
from tvm import te, tirx

import tvmops

STEP = float(np.finfo(np.float32).smallest_subnormal)


def mapped(on_target, function, x):
    operator = on_target(tvmops.transform._operator(function, 1))
    return operator.value_and_grad(np.array(x, np.float32))


def assert_near(found, expected, floor=2 * STEP):
    np.testing.assert_allclose(found, expected, 2e-5, floor)


# Each in TE, and in a form that PyTorch gets right in float64 for |x| up to 200.
S = torch.sigmoid
SMOOTH = {
    "sigmoid": (te.sigmoid, lambda x: (-torch.logaddexp(-x, 0 * x)).exp()),
    "tanh": (lambda x: te.tanh(x / 2), lambda x: x.sign() * (1 - 2 * S(-x.abs()))),
    "softplus": (lambda x: te.log(1 + te.exp(x)), lambda x: torch.logaddexp(x, 0 * x)),
    "softplus by log1p": (lambda x: tirx.log1p(te.exp(-x)), lambda x: torch.logaddexp(-x, 0 * x)),
    "logaddexp": (lambda x: te.logaddexp(x, 101), lambda x: torch.logaddexp(x, 0 * x + 101)),
    "one less a sigmoid": (
        lambda x: 1 - te.sigmoid(x),
        lambda x: (-torch.logaddexp(x, 0 * x)).exp(),
    ),
}
SMOOTH |= {
    "written sigmoid": (lambda x: 1 / (1 + te.exp(-x)), SMOOTH["sigmoid"][1]),
    "its mirror": (lambda x: te.exp(x) / (1 + te.exp(x)), SMOOTH["sigmoid"][1]),
    "its logarithm": (lambda x: -te.log(1 / (1 + te.exp(x))), SMOOTH["softplus"][1]),
    "its complement's": (lambda x: -te.log(1 - te.sigmoid(x)), SMOOTH["softplus"][1]),
    "three terms": (
        lambda x: te.log(2 + te.exp(x) + te.exp(-x)),
        lambda x: (2 + x.exp() + (-x).exp()).log(),
    ),
}
# An intermediate overflows, so results under the least normal number may be lost.
OVERFLOWING = {
    "logistic": (lambda x: 1 / (1 + 0.5 * te.exp(x)), lambda x: 1 / (1 + 0.5 * x.exp())),
    "silu": (lambda x: x / (1 + te.exp(-x)), lambda x: x * S(x)),
    "sech": (lambda x: 1 / te.cosh(x), lambda x: 1 / x.cosh()),
    "gumbel": (lambda x: te.exp(-te.exp(x)), lambda x: (-x.exp()).exp()),
    "gudermannian": (lambda x: te.atan(te.sinh(x)), lambda x: x.sinh().atan()),
    "mish": (
        lambda x: x * te.tanh(te.log(1 + te.exp(x))),
        lambda x: x * torch.logaddexp(x, 0 * x).tanh(),
    ),
}
POINTS = [-200, -120, -100, -60, -19, -1, 0.5, 18, 19, 60, 88, 100, 120, 200]


@pytest.mark.parametrize(
    ("pair", "floor"),
    [*((p, 2 * STEP) for p in SMOOTH.values()), *((p, 1e-38) for p in OVERFLOWING.values())],
    ids=[*SMOOTH, *(f"{name} by hand" for name in OVERFLOWING)],
)
def test_far_from_zero(on_target, pair, floor):
    x = torch.tensor(POINTS, dtype=torch.float64, requires_grad=True)
    exact = pair[1](x)
    found = mapped(on_target, pair[0], POINTS)
    assert_near(found[0], exact.detach(), floor)
    assert_near(found[1], torch.autograd.grad(exact.sum(), x)[0], floor)


@pytest.mark.parametrize("epsilon", [1e-38, 2.0**-145])
def test_a_subnormal_epsilon(on_target, epsilon):
    value, gradient = mapped(on_target, lambda p: p * te.log(p + epsilon), [0])
    assert value == 0
    assert_near(gradient, np.log(epsilon))


def test_a_quotient_does_not_overflow_a_large_upstream():
    x, upstream = np.float32([88]), np.float32([1e6])
    found = tvmops.transform.value_and_grad(
        lambda a: te.log(3 + 2 * te.exp(a)), x, upstream=upstream
    )
    assert_near(found[1], upstream)


def test_an_overflow_gives_no_parameter_a_gradient_of_nan():
    def logistic(x, a):
        return 1 / (1 + a * te.exp(x))

    x = np.float32([120, 0])
    gradients = tvmops.transform.value_and_grad(logistic, x, np.float32(1), wrt=(0, 1))[1]
    assert gradients[0].tolist() == [0, -0.25] and gradients[1] == -0.25


def test_a_polynomial_that_overflows_under_tanh():
    gradient = mapped(lambda op: op, lambda x: te.tanh(x * x * x), [1e20, -1e20])[1]
    assert gradient.tolist() == [0, 0]


SINGULAR = {
    "a root": te.sqrt,
    "two roots": lambda x: te.sqrt(x) * te.sqrt(x),
    "a root of a square": lambda x: te.sqrt(x * x),
    "a root times another's zero": lambda x: te.sqrt(x) * te.sin(te.power(x, 0.25)),
    "x log x": lambda x: x * te.log(x),
    "a pole levelled off": lambda x: te.exp(0.5 * te.log(x * te.exp(x))),
    "a pole undone": lambda x: 1 / (te.exp(x) / x),
    "a root beside an overflow": lambda x: 1 / (te.exp(x + 120) + te.sqrt(x)),
    "an overflow that stays": lambda x: te.exp(x + 120),
    "an overflow under a logarithm": lambda x: 1 / te.log(te.cosh(x + 120)),
    "a logarithm after an overflow": lambda x: te.log(1 / te.cosh(x + 120)),
    "a root after an overflow": lambda x: te.power(1 / te.cosh(x + 120), 0.01),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_true_singularity_stays_loud(name):
    assert not np.isfinite(mapped(lambda op: op, SINGULAR[name], [0])[1])


@pytest.mark.thorough
def test_the_tests_for_singularities_grow_as_the_formula_does():
    def deep(x, m=te):
        for _ in range(12):
            x = m.sqrt(2 + x * x) * x / (1 + m.exp(-x))
        return x

    x = torch.tensor([0.1, -0.5], requires_grad=True)
    (exact,) = torch.autograd.grad(deep(x, torch).sum(), x)
    assert_near(mapped(lambda op: op, lambda x: deep(x), x.tolist())[1], exact)


def test_a_cusp_times_a_smooth_zero_has_a_slope():
    assert mapped(lambda op: op, lambda x: (te.sqrt(x) + 2) * x, [0, 4])[1].tolist() == [2, 5]


@tvmops.operator(logits="rows classes", labels="int rows")
def focal_loss(logits, labels, *, gamma=2.0):
    peak = of_rows(te.max, logits)
    total = of_rows(te.sum, logits, lambda r, k, value: te.exp(value - peak[r]))

    def loss(r):
        log_p = logits[r, labels[r]] - peak[r] - te.log(total[r])
        return -te.power(1 - te.exp(log_p), gamma) * log_p

    return te.compute(labels.shape, loss)


def test_the_focal_loss_of_a_sure_prediction(on_target):
    logits = np.float32([[lead, 0, 1] for lead in (2, *np.linspace(14, 22, 50), 200)])
    labels = np.zeros(len(logits), int)
    x = torch.tensor(logits[:-1], dtype=torch.float64, requires_grad=True)
    log_p = x.log_softmax(1)[:, 0]
    (-((-log_p.expm1()) ** 0.5) * log_p).sum().backward()
    gradient = on_target(focal_loss).value_and_grad(logits, labels, gamma=0.5)[1]
    assert_near(gradient, [*x.grad.numpy(), [0, 0, 0]], 1e-9)
