"""Right gradients pass, and what cannot be compared is counted as skipped."""

import numpy as np
import pytest
from gradient_cases import CASES, PAIRS, d_log_softmax, d_prelu, hard_case, log_softmax, prelu

import tvmops
from tvmops import check_grad

X = np.random.default_rng(0).standard_normal((4, 5))
SEEDS = range(10)  # Of each of 20 cases.


def check_case(name, seed, compiled, directions):
    operator, args, options = hard_case(name, seed)
    forward, backward = (getattr(tvmops, operator), None) if compiled else PAIRS[operator]
    report = check_grad(forward, args, options, backward=backward, directions=directions, seed=seed)
    if directions:
        assert report.skipped == 0
    else:
        size = sum(array.size for array in args if array.dtype.kind == "f")
        near_kinks = 10 if operator in ("prelu", "clip") else name == "p = 0"
        assert report.checked + report.skipped == size
        assert report.skipped <= near_kinks + np.isinf(args[0]).sum()


@pytest.mark.parametrize("directions", [None, 4])
@pytest.mark.parametrize("name", CASES)
def test_numpy_functions_pass_on_hard_inputs(name, directions):
    for seed in SEEDS:
        check_case(name, seed, False, directions)


@pytest.mark.parametrize("directions", [None, 4])
@pytest.mark.parametrize("name", CASES)
def test_operators_pass_on_hard_inputs(name, directions):
    for seed in SEEDS:
        check_case(name, seed, True, directions)


AWKWARD = {
    "stationary": (lambda x: x**3, lambda g, x: 3 * g * x**2, np.zeros(3)),
    "one-sided curvature": (
        lambda x: np.maximum(x, 0) ** 2,
        lambda g, x: 2 * g * np.maximum(x, 0),
        np.array([0.0, 1e-7, -1e-7, 1.0]),
    ),
    "fast": (lambda x: np.sin(1e5 * x), lambda g, x: 1e5 * g * np.cos(1e5 * x), X),
    "steep": (lambda x: np.exp(50 * x), lambda g, x: 50 * g * np.exp(50 * x), X),
    "huge inputs": (np.log, lambda g, x: g / x, 1e15 * abs(X)),
    "tiny inputs": (np.log, lambda g, x: g / x, 1e-11 * abs(X)),
    "offset": (lambda x: 1e7 + np.sin(x), lambda g, x: g * np.cos(x), X),
    "hidden offset": (lambda x: (1e7 + np.sin(x)) - 1e7, lambda g, x: g * np.cos(x), X),
    "tiny": (lambda x: 1e-8 * np.sin(x), lambda g, x: 1e-8 * g * np.cos(x), X),
    "tiny on a constant": (lambda x: 1 + 1e-8 * np.sin(x), lambda g, x: 1e-8 * g * np.cos(x), X),
    "saturated": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2), 15 + X),
    "constant": (lambda x: 0 * x, lambda g, x: 0 * g, X),
}


@pytest.mark.parametrize("directions", [None, 4])
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_function_passes_with_nothing_skipped(name, directions):
    forward, backward, x = AWKWARD[name]
    report = check_grad(forward, (x,), backward=backward, directions=directions)
    assert (report.checked, report.skipped) == (directions or x.size, 0)


@pytest.mark.parametrize(
    "forward", [lambda x: (1e7 + np.sin(x)) - 1e7, lambda x: np.sin(np.float32(x)).astype(float)]
)
def test_a_change_that_is_rounded_away_is_not_taken_for_a_slope_of_zero(forward):
    x = np.random.default_rng(0).standard_normal(300)
    assert check_grad(forward, (x,), backward=lambda g, x: g * np.cos(x)).checked > 200


@pytest.mark.parametrize(
    ("forward", "backward", "special", "why"),
    [
        (np.abs, lambda g, x: g * np.sign(x), 0.0, "1 at a kink"),
        (np.floor, lambda g, x: 0 * g, 1.0, "1 where rounding or a jump"),
        (np.sqrt, lambda g, x: g / (2 * np.sqrt(x)), 0.0, "1 at the edge"),
        (np.cbrt, lambda g, x: g / (3 * np.cbrt(x) ** 2), 0.0, "1 where rounding or a jump"),
        (np.log, lambda g, x: g / x, 0.0, "1 infinite"),
        (np.exp, lambda g, x: g * np.exp(x), 1000.0, "1 infinite"),
        (log_softmax, d_log_softmax, -np.inf, "1 infinite"),
    ],
)
def test_a_special_element_is_skipped(forward, backward, special, why):
    x = np.array([0.3, special, 1.7])
    report = check_grad(forward, (x,), backward=backward)
    assert (report.checked, report.skipped) == (2, 1)
    assert why in str(report)
    assert check_grad(forward, (x,), backward=backward, directions=3).checked == 3


def test_a_kink_within_the_step_is_stepped_under():
    x = np.array([[3e-6, -3e-6, 1e-7, -1e-7]])
    assert check_grad(prelu, (x, np.full(4, 0.2)), backward=d_prelu, wrt="x").checked == 4


def test_directions_pass_among_many_kinks_and_say_that_they_moved():
    x = np.random.default_rng(0).standard_normal((200, 300)).round(1)
    report = check_grad(prelu, (x, np.full(300, 0.2)), backward=d_prelu, directions=4)
    assert (report.checked, report.skipped) == (8, 0)
    assert "moved" in report.inputs["x"].note


def test_a_loss_near_zero_passes_although_its_gradient_cancels():
    logits = X + 32 * np.eye(4, 5)
    report = check_grad(tvmops.softmax_with_cross_entropy, (logits, np.arange(4)))
    assert report.checked >= 16


def test_an_ignored_row_may_hold_nan():
    logits = np.where(np.arange(4)[:, None] == 1, np.nan, X)
    args = logits, [0, -100, 2, 3]
    assert check_grad(tvmops.softmax_with_cross_entropy, args).skipped == 5
    assert check_grad(tvmops.softmax_with_cross_entropy, args, directions=2).checked == 2
