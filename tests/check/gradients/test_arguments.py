"""What `check_grad` accepts, what it refuses, and what it costs."""

import io
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from gradient_cases import d_softmax, softmax
from processes import run_python

import tvmops
from tvmops import InvalidArgumentError, check_grad
from tvmops.check.gradients import progress

LOSS = tvmops.softmax_with_cross_entropy
X = np.random.default_rng(0).standard_normal((3, 4))
LABELS = np.array([0, 3, 1])
SOFT = softmax(X[::-1])


@pytest.mark.parametrize(
    ("wrt", "names"),
    [
        (None, ["logits", "labels"]),
        ("labels", ["labels"]),
        (0, ["logits"]),
        ((1, "logits", 0), ["labels", "logits"]),
        ([False, True], ["labels"]),
        (np.array([True, False]), ["logits"]),
    ],
)
def test_wrt_picks_inputs(wrt, names):
    report = check_grad(LOSS, (X, SOFT), {"weight": [1.0, 2.0, 3.0, 4.0]}, wrt=wrt)
    assert list(report.inputs) == names
    assert report.checked == 12 * len(names)


@pytest.mark.parametrize(
    "logits",
    [X.tolist(), X.astype(np.float16), X.astype(ml_dtypes.bfloat16), X.astype(">f4", order="F")],
)
def test_any_float_array_is_checked_in_float64(logits):
    report = check_grad(LOSS, (), {"logits": logits, "labels": [0, 3, 1], "reduction": "none"})
    assert report.checked == 12
    assert report.inputs["logits"].worst_absolute.abs_error < 1e-9


@pytest.mark.parametrize(
    ("wrt", "checked"),
    [(None, 16), ("b", 4), (1, 4), ([False, False, True], 4), ([True, False], 12)],
)
def test_transform_is_checked_with_its_function_as_the_first_argument(wrt, checked):
    args = lambda a, b: a * b * b, X, X[0]
    assert check_grad(tvmops.transform, args, wrt=wrt).checked == checked


def test_a_declared_operator_with_a_wrong_gradient_is_caught():
    from tvm import te

    @tvmops.operator(x="size")
    def square(x):
        return te.compute(x.shape, lambda i: x[i] * x[i])

    @square.gradient
    def _(upstream, x):
        return {"x": te.compute(x.shape, lambda i: upstream[i] * x[i])}

    with pytest.raises(tvmops.GradientError, match=r"square for x(.|\n)*constant, 0.5 \(1/2\)"):
        check_grad(square, (X[0],))


def test_several_outputs_each_get_an_upstream():
    def forward(a, b):
        return a * b, a.argmax(), (a**2).sum()

    def backward(upstream, a, b):
        product, _, squares = upstream
        return product * b + 2 * a * squares, (product * a).sum(0)

    report = check_grad(forward, (X, X[0]), backward=backward)
    assert {name: entry.checked for name, entry in report.inputs.items()} == {"a": 12, "b": 4}


def test_a_python_float_is_checked_if_it_has_a_gradient():
    def forward(x, factor, power, axis):
        return (factor * x**power).sum(axis)

    def backward(g, x, factor, power, axis):
        return g * factor * power * x ** (power - 1), (g * x**power).sum(), None, None

    report = check_grad(forward, (abs(X), 2.0, 3.0, 0), backward=backward)
    assert list(report.inputs) == ["x", "factor"]


@pytest.mark.parametrize("directions", [None, 2])
def test_functions_may_overwrite_and_return_their_arguments(directions):
    def forward(x, counts, *, gain):
        counts += 1
        gain *= 2
        x *= gain * counts
        return x

    def backward(g, x, counts, *, gain):
        g *= 2 * gain * (counts + 1)
        x[:] = g
        return x, None

    x, counts, gain = X.copy(), np.arange(4), np.ones(4)
    report = check_grad(
        forward, (x, counts), {"gain": gain}, backward=backward, directions=directions
    )
    assert report.checked == (directions or 12)
    assert (x.tolist(), counts.tolist(), gain.tolist()) == (X.tolist(), [0, 1, 2, 3], [1] * 4)


def test_forward_may_reuse_its_result():
    out = np.empty_like(X)
    report = check_grad(lambda x: np.sin(x, out=out), (X,), backward=lambda g, x: g * np.cos(x))
    assert report.checked == 12


def test_a_seed_repeats_a_report():
    first, again, other = (check_grad(LOSS, (X, LABELS), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"index_range": (0.5, 0.5)}, "index_range is (0.5, 0.5)"),
        ({"index_range": (0.7, 0.2)}, "index_range is (0.7, 0.2)"),
        ({"index_range": (0, 5)}, "two fractions"),
        ({"index_range": 0.5}, "two fractions"),
        ({"index_range": (0.5, 0.51)}, "holds no element (logits has 12)"),
        ({"wrt": "logit"}, "wrt holds 'logit'"),
        ({"wrt": 7}, "logits (0), labels (1), weight (2)"),
        ({"wrt": "labels"}, "labels, but that is int64"),
        ({"wrt": "weight"}, "is a constant of the operator"),
        ({"wrt": ()}, "picks no input"),
        ({"wrt": [False, False]}, "picks no input"),
        ({"wrt": [True]}, "each of the 2 arguments"),
        ({"step": 0}, "step is 0"),
        ({"step": -1e-5}, "positive"),
        ({"step": np.nan}, "step is nan"),
        ({"loss": "max"}, "loss is 'max'"),
        ({"max_rel_error": 1}, "max_rel_error is 1"),
        ({"min_abs_error": np.inf}, "min_abs_error is inf"),
        ({"directions": 0}, "directions is 0"),
        ({"directions": True}, "directions is True"),
        ({"seed": -1}, "seed is -1"),
        ({"backward": 3}, "backward is of type int"),
    ],
)
def test_a_bad_setting_is_refused(settings, words):
    kwargs = {"weight": np.ones(4)} if "wrt" in settings else None
    with pytest.raises(InvalidArgumentError, match=r"^check_grad: .*\.$") as caught:
        check_grad(LOSS, (X, LABELS), kwargs, **settings)
    assert words in str(caught.value)


def identity(g, x):
    return g


def changes_after(calls):
    counter = itertools.count()
    return lambda x: x * (1 + (next(counter) >= calls))


@pytest.mark.parametrize("directions", [None, 2])
@pytest.mark.parametrize(
    ("make_forward", "args", "backward", "words"),
    [
        (lambda: np.sin, (X,), None, "sin is not a tvmops operator"),
        (lambda: np.sin, X, identity, "write (x,)"),
        (lambda: "sin", (X,), identity, "forward is of type str"),
        (lambda: np.sin, (LABELS,), identity, "without a floating-point input"),
        (lambda: np.sin, (X,), lambda g, x: (g, g), "returned 2 gradients"),
        (lambda: np.sin, (X[:0],), identity, "nothing to compare"),
        (lambda: np.float32, (X,), identity, "returned float32"),
        (lambda: np.argmax, (X,), identity, "returned int64"),
        (lambda: changes_after(1), (X,), identity, "different results for the same input"),
        (lambda: changes_after(3), (X,), identity, "different results for the same input"),
        (lambda: np.exp, (np.full(3, -np.inf),), identity, "nothing could be compared"),
        (lambda: lambda x: 1e20 + x, (X,), identity, "nothing could be compared"),
        (lambda: LOSS, ([[-np.inf, 0.0]], [0]), None, "no finite output"),
    ],
)
def test_a_bad_subject_is_refused(make_forward, args, backward, words, directions):
    with pytest.raises(InvalidArgumentError, match=r"^check_grad: .*\.$") as caught:
        check_grad(make_forward(), args, backward=backward, directions=directions)
    assert words in str(caught.value)


def test_a_check_of_nothing_but_kinks_is_refused():
    with pytest.raises(InvalidArgumentError, match="3 at a kink"):
        check_grad(np.abs, (np.zeros(3),), backward=identity)


def test_an_operator_reports_its_own_bad_input():
    with pytest.raises(InvalidArgumentError, match=r"^softmax_with_cross_entropy: labels\[1\]"):
        check_grad(LOSS, (X, [0, 9, 1]))


def test_a_bundle_without_float64_says_how_to_build_it(bundle_folder):
    operator = tvmops.load(bundle_folder).softmax_with_cross_entropy
    words = r"^check_grad: the check runs in float64.*run `tvmops build .*--dtype float64.*`\.$"
    with pytest.raises(tvmops.UnavailableError, match=words) as caught:
        check_grad(operator, (X.astype(np.float32), LABELS))
    assert "Convert" not in str(caught.value)


@pytest.mark.parametrize(("directions", "calls"), [(None, 2 * 600), (8, 2 * 8)])
def test_each_comparison_costs_two_calls(directions, calls):
    counter = itertools.count()

    def forward(x):
        next(counter)
        return softmax(x)

    x = np.random.default_rng(0).standard_normal((20, 30))
    check_grad(forward, (x,), backward=d_softmax, directions=directions)
    assert next(counter) == calls + 2  # At the point itself, and to see that it repeats.


@pytest.mark.parametrize("settings", [{"index_range": (0, 0.001)}, {"directions": 16}])
def test_memory_is_a_few_copies_of_the_input(settings):
    x = np.random.default_rng(0).standard_normal((200, 500))
    tracemalloc.start()
    try:
        check_grad(np.square, (x,), backward=lambda g, x: 2 * g * x, **settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * x.nbytes


def test_a_short_check_prints_nothing(capsys):
    check_grad(softmax, (X,), backward=d_softmax)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_check_shows_progress_and_suggests_directions(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    check_grad(softmax, (X,), backward=d_softmax)
    text = stream.getvalue()
    assert text.count("directions=8") == 1
    assert ("\x1b" in text, "1 of 12 elements" in text) == (terminal, not terminal)


def test_a_check_imports_nothing_heavy():
    code = """
        import sys, tvmops
        tvmops.check_grad(lambda x: 2 * x, ([1.0],), backward=lambda g, x: 2 * g)
        print(*sys.modules)
    """
    assert not {"tvm", "torch", "rich"} & set(run_python(code).split())
