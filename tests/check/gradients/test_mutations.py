"""Wrong gradients are caught with the default settings, and the report says how."""

import pickle

import numpy as np
import pytest
from gradient_cases import (
    CASES,
    PAIRS,
    clip,
    d_clip,
    d_entropy,
    d_from_probs,
    d_log_softmax,
    d_prelu,
    d_softmax,
    entropy,
    from_probs,
    hard_case,
    log_softmax,
    prelu,
    softmax,
)

from tvmops import GradientError, check_grad

X = np.random.default_rng(0).standard_normal((6, 7))
LABELS = np.arange(6)
ALPHA = np.linspace(0.1, 0.4, 7)
MASKED = np.where(np.arange(7) == 6, -np.inf, X)
SMALL_P = np.where(np.eye(6, 7), 1e-7, softmax(X))


def edited(backward, index, edit):
    def wrong(*args):
        gradient = backward(*args)
        gradient[index] = edit(gradient[index])
        return gradient

    return wrong


def of_loss(index, edit, x=X):
    return entropy, edited(d_entropy, index, edit), x, LABELS


def d_sin(g, x):
    return g * np.cos(x)


MUTATIONS = {
    "wrong sign": of_loss(..., np.negative),
    "missing 1/N": of_loss(..., lambda d: 6 * d),
    "off by 0.01%": of_loss(..., lambda d: 1.0001 * d),
    "one wrong element": of_loss((3, 4), lambda d: 1.01 * d),
    "wrong last column": of_loss((..., -1), lambda d: 0),
    "wrong last row": of_loss(-1, lambda d: d[::-1]),
    "NaN": of_loss((2, 2), lambda d: np.nan),
    "infinity": of_loss((2, 2), lambda d: np.inf),
    "NaN at a masked logit": of_loss((0, 6), lambda d: np.nan, MASKED),
    "wrong beside masked logits": of_loss((0, 1), lambda d: 0, MASKED),
    "wrong near 1e4": of_loss((3, 4), lambda d: 1.01 * d, X + 1e4),
    "rounded to float16": of_loss(..., lambda d: d.astype(np.float16)),
    "ignored scalar upstream": (entropy, lambda g, *a: d_entropy(1.0, *a), X, LABELS),
    "zeros for softmax": (softmax, lambda g, x: 0 * x, X),
    "diagonal of softmax": (softmax, lambda g, x: g * softmax(x) * (1 - softmax(x)), X),
    "ignored upstream": (np.sin, lambda g, x: np.cos(x), X),
    "permuted upstream": (np.sin, lambda g, x: d_sin(g[::-1], x), X),
    "absolute upstream": (np.sin, lambda g, x: d_sin(abs(g), x), X),
    "transposed": (np.sin, lambda g, x: d_sin(g, x).T, X[:, :6]),
    "wrong shape": (np.sin, lambda g, x: d_sin(g, x).ravel(), X),
    "missing": (prelu, lambda *a: (d_prelu(*a)[0], None), X, ALPHA),
    "too few": (prelu, lambda *a: d_prelu(*a)[:1], X, ALPHA),
    "swapped": (np.multiply, lambda g, a, b: (g * a, g * b), X, X + 1),
    "dropped broadcast sum": (np.add, lambda g, x, b: (g, g[0]), X, ALPHA),
    "unsummed broadcast": (np.add, lambda g, x, b: (g, g), X, ALPHA),
    "near 1e-8": (lambda x: 1e-8 * np.sin(x), lambda g, x: 1e-8 * g, X),
    "near 1e-8 on a constant": (lambda x: 1 + 1e-8 * np.sin(x), lambda g, x: 1e-8 * g, X),
    "zeros for 1e-8 on 1e4": (lambda x: 1e4 + 1e-8 * x, lambda g, x: 0 * g, X),
    "1e-8 for zeros": (lambda x: 0 * x + 1, lambda g, x: 1e-8 * g, X),
    "near 1e-13": (lambda x: 1e-13 * np.sin(x), lambda g, x: 1e-13 * g, X),
    "under an offset of 1e12": (lambda x: 1e12 + x, lambda g, x: 0 * g, X),
    "ignored clip": (lambda x: clip(x, low=-1, high=1), lambda g, x: g, X),
    "wrong beside kinks": (np.abs, lambda g, x: g, np.where(X > 0, 0, X)),
    "wrong within a step of a kink": (lambda x: np.maximum(x, 0), lambda g, x: g, -1e-6 * abs(X)),
    "ignored dead zone": (lambda x: x - np.clip(x, -0.01, 0.01), lambda g, x: g, X / 1000),
    "straight through rounding": (np.round, lambda g, x: g, X),
    "ignored ripple": (lambda x: x + 1e-6 * np.sin(1e4 * x), lambda g, x: g, X),
    "wrong under float32 noise": (
        lambda x: np.sin(x.astype(np.float32)).astype(np.float64),
        lambda g, x: 1.1 * d_sin(g, x),
        X,
    ),
    "clamped at p = 1e-7": (
        from_probs,
        lambda g, p, labels: d_from_probs(g, p + 1e-9, labels),
        SMALL_P,
        LABELS,
    ),
    "masked log_softmax": (log_softmax, edited(d_log_softmax, (1, 1), np.negative), MASKED),
    "forward gives NaN": (np.log, lambda g, x: g / x, X),
    "second output ignored": (lambda x: (np.sin(x), x.sum()), lambda g, x: d_sin(g[0], x), X),
}


def failure(forward, backward, *args, **settings):
    with pytest.raises(GradientError) as caught:
        check_grad(forward, args, backward=backward, **settings)
    return caught.value


@pytest.mark.parametrize("directions", [None, 8])
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name, directions):
    report = failure(*MUTATIONS[name], directions=directions).report
    assert not report.passed
    assert 0 < report.failed <= report.checked


@pytest.mark.parametrize("directions", [None, 4])
@pytest.mark.parametrize("name", CASES)
def test_hard_inputs_do_not_excuse_a_small_error(name, directions):
    operator, args, options = hard_case(name, 1)
    forward, backward = PAIRS[operator]

    def wrong(*args, **options):
        found = backward(*args, **options)
        return [1.001 * d for d in found] if isinstance(found, tuple) else 1.001 * found

    with pytest.raises(GradientError):
        check_grad(forward, args, options, backward=wrong, directions=directions)


@pytest.mark.parametrize("directions", [None, 8])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong sign", "the right one negated."),
        ("missing 1/N", "the right one times a constant, 6."),
        ("ignored scalar upstream", "as if it ignored its upstream."),
        ("zeros for softmax", "zero everywhere"),
        ("NaN", "x[2, 2] has analytic nan"),
        ("one wrong element", "x[3, 4] has analytic"),
        ("wrong shape", "has shape (42,), but must have shape (6, 7)."),
        ("missing", "for alpha does not match"),
        ("forward gives NaN", "forward function gives NaN"),
    ],
)
def test_the_message_names_the_fault(name, words, directions):
    assert words in str(failure(*MUTATIONS[name], directions=directions))


def test_the_report_holds_the_wrong_element_and_survives_pickling():
    error = pickle.loads(pickle.dumps(failure(*MUTATIONS["one wrong element"])))
    entry = error.report.inputs["x"]
    assert (entry.checked, entry.skipped, entry.failed, entry.note) == (42, 0, 1, "")
    worst = entry.worst_relative
    assert worst == entry.worst_absolute
    assert worst.index == (3, 4)
    assert worst.analytic == pytest.approx(1.01 * worst.numeric)
    assert worst.rel_error == pytest.approx(0.01 / 2.01)
    assert str(error) == str(error.report)
    assert "x: 1 of 42 elements failed, 0 skipped." in str(error)


def test_directions_find_one_wrong_element_among_many():
    x = np.random.default_rng(1).standard_normal((300, 500))
    error = failure(softmax, edited(d_softmax, (123, 456), np.negative), x, directions=8)
    assert error.report.inputs["x"].worst_absolute.index == (123, 456)


@pytest.mark.parametrize("loss", ["sum", "mean"])
def test_a_constant_upstream_cannot_see_zeros_for_softmax(loss):
    assert check_grad(softmax, (X,), backward=lambda g, x: 0 * x, loss=loss).checked == X.size


@pytest.mark.parametrize(("loss", "slope"), [("sum", 1.0), ("mean", 1 / 42)])
def test_the_sum_and_the_mean_are_what_they_say(loss, slope):
    entry = failure(lambda x: x, lambda g, x: -g, X, loss=loss).report.inputs["x"]
    assert entry.worst_absolute.numeric == pytest.approx(slope)


def test_the_limits_decide():
    def check(error, **limits):
        return check_grad(lambda x: 2 * x, (X,), backward=lambda g, x: 2 * g + error, **limits)

    assert check(3e-5, loss="sum").passed
    assert check(1e-3, max_rel_error=1e-3).passed
    assert check(1e-3, min_abs_error=2e-3).passed
    with pytest.raises(GradientError):
        check(5e-5, loss="sum")


def test_only_the_index_range_is_checked():
    wrong = edited(lambda g, x: d_clip(g, x, low=-9, high=9), [1, 7], np.negative)
    x = np.arange(10.0) / 2
    assert check_grad(lambda x: x, (x,), backward=wrong, index_range=(0.2, 0.7)).checked == 5
    assert check_grad(
        lambda x: x, (x,), backward=wrong, index_range=(0.2, 0.7), directions=2
    ).passed
    entry = failure(lambda x: x, wrong, x, index_range=(0.2, 0.8)).report.inputs["x"]
    assert (entry.failed, entry.worst_absolute.index) == (1, (7,))
