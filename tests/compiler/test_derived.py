"""Declarations with derived gradients: the table, branches, ties, TE's traps and index checks."""

import math

import numpy as np
import pytest
import torch
from declaring import assert_close, assert_like_torch, normal, of_columns, of_rows, over
from tvm import te, tirx

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.ir.cutting import expanded
from tvmops.ir.graph import walk
from tvmops.ir.operations import MAX_SHIFTED, STOP, TIED
from tvmops.passes.fuse import nests
from tvmops.runtime.variant import Variant
from tvmops.transforms.derivatives import DERIVATIVES

F = torch.nn.functional
INF, NAN = math.inf, math.nan
SHAPES = [(1, 1), (19, 5), (11, 131)]
EMULATOR = Emulator()


def cases(index, values):
    """Choose by position, so that many cases share one kernel."""
    *others, chosen = values
    for place, value in reversed(list(enumerate(others))):
        chosen = te.if_then_else(tirx.EQ(index, tirx.const(place, "int64")), value, chosen)
    return chosen


def scalars(*values):
    return te.compute((len(values),), lambda i: cases(i.astype("int64"), values))


def of_operand(name, place):
    return [lambda *pair, m=m: getattr(m, name)(pair[place]) for m in (tirx, torch)]


# Each entry in TE and in PyTorch, of a in (0.1, 0.9) and b in (-2, 2).
TABLE = {
    **{
        name: of_operand(name, 0)
        for name in (
            "sqrt",
            "rsqrt",
            "log",
            "log1p",
            "log2",
            "log10",
            "asin",
            "acos",
            "atanh",
            "tan",
        )
    },
    **{
        name: of_operand(name, 1)
        for name in (
            *("abs", "exp", "exp2", "sigmoid", "erf", "sin", "cos", "atan", "sinh", "cosh"),
            *("tanh", "asinh", "floor", "ceil", "trunc", "round"),
        )
    },
    **{
        name: (getattr(tirx, name), getattr(torch, name)) for name in ("hypot", "atan2", "copysign")
    },
    "add": (lambda a, b: a + b,) * 2,
    "sub": (lambda a, b: a - b,) * 2,
    "mul": (lambda a, b: a * b,) * 2,
    "div": (lambda a, b: b / a,) * 2,
    "fmod": (lambda a, b: tirx.fmod(b, a), lambda a, b: torch.fmod(b, a)),
    "pow": (tirx.power, torch.pow),
    "max": (tirx.Max, torch.maximum),
    "min": (tirx.Min, torch.minimum),
    "select": (lambda a, b: te.if_then_else(a < b, a, -b), lambda a, b: torch.where(a < b, a, -b)),
    "expm1": (lambda a, b: te.exp(b) - 1, lambda a, b: torch.expm1(b)),
    "logaddexp": (te.logaddexp, torch.logaddexp),
    "exp10": (lambda a, b: tirx.exp10(b), lambda a, b: 10**b),
    "acosh": (lambda a, b: te.acosh(a + 1), lambda a, b: torch.acosh(a + 1)),
}


def test_each_derivative_in_the_table(on_target):
    assert DERIVATIVES.keys() - TABLE.keys() == {
        "cast",
        "rounded",
        MAX_SHIFTED,
        STOP,
        *TIED.values(),
    }  # These have tests of their own.
    which = np.arange(len(TABLE)).repeat(20)

    @tvmops.operator(a="n", b="n", which="int n")
    def table(a, b, which):
        def element(i):
            return cases(which[i] + 0, [f(a[i] + 0.0, b[i] + 0.0) for f, _ in TABLE.values()])

        return te.compute(a.shape, element)

    def reference(a, b, which):
        return torch.cat(
            [f(a[which == i], b[which == i]) for i, (_, f) in enumerate(TABLE.values())]
        )

    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.1, 0.9, which.size), rng.uniform(-2, 2, which.size)
    assert_like_torch(on_target(table), reference, a, b, which)


def test_an_untaken_branch_contributes_exactly_zero(on_target):
    @tvmops.operator(x="rows cols", w="cols", s="")
    def guarded(x, w, s):
        total = of_rows(te.sum, x, lambda r, k, value: value * w[k])

        def element(r, c):
            own = te.if_then_else(x[r, c] > 0, te.sqrt(x[r, c]) * te.log(w[c]), 0)
            row = te.if_then_else(total[r] > 0, te.log(total[r]) * te.sqrt(s()), 0)
            return own + row

        return te.compute(x.shape, element)

    x, w = np.array([[4.0, 0, -1], [0, -INF, -3], [-1, NAN, 0], [0, 0, 0]]), np.array([1.0, 0, -1])
    value, (dx, dw, ds) = on_target(guarded).value_and_grad(x, w, np.array(4.0), wrt=(0, 1, 2))
    assert_close(value[0], 2 * math.log(5))
    assert_close(dx[0], 1.2 * w)
    assert_close(dw, 1.2 * x[0] + [2, 0, 0])
    assert_close(ds, 0.75 * math.log(5))
    assert not value[1:].any() and not dx[1:].any()

    _, gradients = on_target(guarded).value_and_grad(x[1:], w, np.array(-1.0), wrt=(0, 1, 2))
    assert not any(gradient.any() for gradient in gradients)


def test_the_loser_of_a_maximum_contributes_exactly_zero():
    @tvmops.operator(x="rows cols")
    def peaks(x):
        peak = of_rows(te.max, x, lambda r, k, value: te.log(value))
        return te.compute(peak.shape, lambda r: tirx.Max(peak[r], tirx.const(-9, x.dtype)))

    value, dx = peaks.value_and_grad(np.array([[0.0, 2], [0, 0]]))
    assert_close(value, [math.log(2), -9])
    assert dx.tolist() == [[0, 0.5], [0, 0]]


def test_an_empty_batch_gives_its_parameters_a_gradient_of_zero():
    @tvmops.operator(x="rows cols", w="cols", s="")
    def mean_loss(x, w, s):
        totals = of_columns(te.sum, x, lambda k, c, value: value * w[c] * s())
        return te.compute(w.shape, lambda c: totals[c] / x.shape[0])

    for rows in (0, 3):
        arrays = normal(rows, 4), normal(4), normal()
        assert_like_torch(mean_loss, lambda x, w, s: (x * w * s).mean(0), *arrays)


def test_ties_share_a_gradient_equally(on_target):
    @tvmops.operator(x="rows cols", y="rows cols")
    def extremes(x, y):
        i, j = te.reduce_axis((0, x.shape[0])), te.reduce_axis((0, x.shape[1]))
        whole = te.compute((), lambda: te.max(x[i, j], axis=[i, j]))
        top, bottom = of_rows(te.max, x), of_columns(te.min, x)
        again = of_rows(te.max, x, lambda r, k, value: top[r])

        def element(r, c):
            pair = x[r, c] + 0.0, y[r, c] + 0.0
            return whole() + 2 * again[r] + 3 * bottom[c] + tirx.Max(*pair) + 5 * tirx.Min(*pair)

        return te.compute(x.shape, element)

    def reference(x, y):
        reduced = x.amax() + 2 * x.amax(1, keepdim=True) + 3 * x.amin(0)
        return reduced + torch.maximum(x, y) + 5 * torch.minimum(x, y)

    for shape in SHAPES:
        x, y = (np.sign(normal(*shape, seed=seed).round()) for seed in (0, 1))
        assert_like_torch(on_target(extremes), reference, x, y)


# Of the library, an element, its row's maximum, a temperature, and a function that sums a row.
CANCELLING = {
    "softmax": lambda m, x, top, t, total: m.exp(x - top) / total(lambda x: m.exp(x - top)),
    "log-sum-exp": lambda m, x, top, t, total: top + m.log(total(lambda x: m.exp(x - top))),
    "with temperature": lambda m, x, top, t, total: (
        top + t * m.log(total(lambda x: m.exp((x - top) / t)))
    ),
}
NOT_CANCELLING = {
    "no sum": lambda m, x, top, t, total: m.exp(x - top),
    "not added back": lambda m, x, top, t, total: m.log(total(lambda x: m.exp(x - top))),
    "an epsilon": lambda m, x, top, t, total: (
        m.exp(x - top) / (total(lambda x: m.exp(x - top)) + 1)
    ),
    "one temperature": lambda m, x, top, t, total: (
        top + m.log(total(lambda x: m.exp((x - top) / t)))
    ),
    "twice": lambda m, x, top, t, total: m.exp(x - top) / total(lambda x: m.exp(2 * (x - top))),
    "a sum of gaps": lambda m, x, top, t, total: top + total(lambda x: x - top),
    "a varying rate": lambda m, x, top, t, total: (
        m.exp((x - top) * x) / total(lambda x: m.exp((x - top) * x))
    ),
    "a constant branch": lambda m, x, top, t, total: (
        m.exp(x - top) / total(lambda x: m.where(x > 0, m.exp(x - top), 1.0))
    ),
    "a difference": lambda m, x, top, t, total: m.exp(x - top) - total(lambda x: m.exp(x - top)),
}


class Te:
    exp, log, where = map(staticmethod, (te.exp, te.log, te.if_then_else))


def below_the_peak(*formulas):
    """Return the sum of the formulas as an operator, and in PyTorch."""

    @tvmops.operator(x="rows cols")
    def shifted(x, *, t=1.7):
        top = of_rows(te.max, x)

        def stage(formula):
            def term(r, k, value):
                found = []
                formula(Te, value, top[r], t, lambda term: found.append(term(value)) or value)
                return found[0] if found else value

            total = of_rows(te.sum, x, term)
            return te.compute(
                x.shape, lambda r, c: formula(Te, x[r, c], top[r], t, lambda _: total[r])
            )

        stages = [stage(formula) for formula in formulas]
        return te.compute(x.shape, lambda r, c: sum(each[r, c] for each in stages))

    def reference(x, t=1.7):
        top = x.amax(1, keepdim=True)
        values = (f(torch, x, top, t, lambda term: term(x).sum(1, keepdim=True)) for f in formulas)
        return sum(values).expand(x.shape)

    return shifted, reference


def gradient_program(op, *wrt, **types):
    return op._program(Variant(tuple(types.items()), (), wrt)).function


@pytest.mark.parametrize("name", [*CANCELLING, *NOT_CANCELLING])
def test_a_maximum_loses_its_gradient_only_if_it_cancels(name):
    op, _ = below_the_peak((CANCELLING | NOT_CANCELLING)[name])
    gradient = expanded(gradient_program(op, "x", x="float64")).results[1].value
    counts_ties = any(n.op == "eq" and n.args[1].op == "amax" for n in walk([gradient]))
    assert counts_ties == (name in NOT_CANCELLING)


@pytest.mark.parametrize("formulas", [CANCELLING, NOT_CANCELLING], ids=["cancels", "does not"])
def test_gradients_below_a_maximum(formulas):
    op, reference = below_the_peak(*formulas.values())
    for shape in SHAPES:
        assert_like_torch(op, reference, normal(*shape))


def test_reductions_of_nothing_of_nan_and_of_infinity(on_target):
    @tvmops.operator(x="rows cols")
    def reductions(x):
        stages = [of_rows(reducer, x) for reducer in (te.sum, te.max, te.min)]
        return te.compute(
            (x.shape[0], 3), lambda r, i: cases(i.astype("int64"), [s[r] for s in stages])
        )

    op = on_target(reductions)
    assert op(np.zeros((2, 0))).tolist() == [[0, -INF, INF]] * 2
    for columns in (3, 131):
        x = np.repeat([[-INF], [INF], [1], [1], [1]] * 4, columns, 1)
        x[2, 0] = x[3, 1] = x[4, -1] = NAN
        assert_close(op(x), np.stack([x.sum(1), x.max(1), x.min(1)], 1))


def test_constants_have_all_their_digits_in_float64():
    @tvmops.operator(x="n")
    def constants(x):
        n = x.shape[0]
        values = 1.0 / n, te.sqrt(2.0), te.const(0.1), te.sqrt(n), te.log(3.0), n * 0.1, 0.1
        return te.compute(x.shape, lambda i: cases(i, [x[i] * value for value in values]))

    exact = [1 / 7, math.sqrt(2), 0.1, math.sqrt(7), math.log(3), 0.7, 0.1]
    for found in constants.value_and_grad(np.ones(7)):
        assert_close(found, exact, 1e-15)


@tvmops.operator(x="rows cols", w="cols")
def weighted_total(x, w):
    i, j = te.reduce_axis((0, x.shape[0])), te.reduce_axis((0, x.shape[1]))
    return te.compute((), lambda: te.sum(x[i, j] * w[j], axis=[i, j]))


def test_a_16_bit_sum_is_rounded_once():
    x, w = np.ones((3000, 4), np.float16), np.ones(4, np.float16)
    value, dw = weighted_total.value_and_grad(x, w, wrt="w")
    assert value == 12000 and dw.tolist() == [3000] * 4


def test_a_float32_sum_of_a_million_rows_keeps_its_accuracy():
    x, w = np.full((1_000_000, 3), 0.1, np.float32), np.ones(3, np.float32)
    value, dw = weighted_total.value_and_grad(x, w, wrt="w")
    assert_close(value, 300_000, 2e-6)
    assert_close(dw, 100_000, 2e-6)


@pytest.mark.parametrize("shape", [(50_001, 3), (700, 301), (20, 30_000)])
def test_column_sums_have_the_same_bits_at_any_thread_count(shape):
    x, w = normal(*shape).astype(np.float32), normal(shape[1]).astype(np.float32)
    before, results = tvmops.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            tvmops.set_num_threads(threads)
            results.add(b"".join(a.tobytes() for a in weighted_total.value_and_grad(x, w, wrt="w")))
    finally:
        tvmops.set_num_threads(before)
    assert len(results) == 1


def test_the_options_of_a_reduction():
    @tvmops.operator(x="rows cols", start="rows")
    def parts(x, start):
        def rows(reducer, extent, **keywords):
            def row(r):
                made = {name: lambda k, f=f: f(r, k) for name, f in keywords.items()}
                return over(reducer, extent, lambda k: x[r, k], **made)

            return te.compute(start.shape, row)

        n = x.shape[1]
        stages = [
            rows(te.sum, n, where=lambda r, k: k <= r),
            rows(te.max, n, where=lambda r, k: k % 2 == 0),
            rows(te.sum, n, init=lambda r, k: start[r]),
            rows(te.min, n, init=lambda r, k: start[r]),
            rows(te.sum, (2, n)),
        ]
        return te.compute(start.shape, lambda r: sum(s[r] * (i + 1) for i, s in enumerate(stages)))

    def reference(x, start):
        started = 3 * (x.sum(1) + start) + 4 * torch.minimum(x.amin(1), start)
        return x.tril().sum(1) + 2 * x[:, ::2].amax(1) + started + 5 * x[:, 2:].sum(1)

    for shape in SHAPES:
        assert_like_torch(parts, reference, normal(*shape), normal(shape[0]))


def test_integer_division_never_traps(on_target):
    @tvmops.operator(x="n", a="int n", b="int n")
    def quotients(x, a, b):
        return te.compute(x.shape, lambda i: x[i] * (a[i] // b[i]) + a[i] % b[i])

    a, b = (grid.ravel() for grid in np.meshgrid([-(2**63), -7, 0, 6, 7], [-2, -1, 0, 1, 3]))
    with np.errstate(all="ignore"):
        expected = 0.125 * (a // b) + a % b
    assert_close(on_target(quotients)(np.full(a.size, 0.125), a, b), expected)


def test_explicit_casts(on_target):
    @tvmops.operator(x="rows cols")
    def casts(x):
        wide = of_rows(te.sum, x, lambda r, k, value: value.astype("float64") + 1e9)

        def element(r, c):
            rounded = x[r, c].astype("float16").astype(x.dtype)
            return (wide[r] - 1e9 * x.shape[1].astype("float64")).astype(
                x.dtype
            ) * 2 + rounded * rounded

        return te.compute(x.shape, element)

    for shape in SHAPES:
        x = normal(*shape).astype(np.float32)
        rounded = x.astype(np.float16).astype(np.float64)
        value, dx = on_target(casts).value_and_grad(x)
        assert value.dtype == dx.dtype == np.float32
        assert_close(value, 2 * x.sum(1, np.float64, keepdims=True) + rounded**2, 2e-5)
        assert_close(dx, 2 * shape[1] + 2 * rounded, 1e-6)


def test_a_result_shape_may_be_a_formula():
    @tvmops.operator(x="rows cols")
    def pooled(x, *, width=2):
        def element(r, c):
            return over(te.sum, width, lambda k: x[r + 1, c * width + k] - x[r, c * width + k])

        return te.compute((x.shape[0] - 1, x.shape[1] // width), element)

    def reference(x, width):
        count = x.shape[1] // width
        steps = (x[1:] - x[:-1])[:, : count * width]
        return steps.reshape(len(steps), count, width).sum(2)

    for shape in [(0, 4), *SHAPES]:
        for width in (2, 3):
            assert_like_torch(pooled, reference, normal(*shape), width=width)


@tvmops.operator(table="words features", ids="int *tokens")
def embedding(table, ids):
    return te.compute((ids.shape[0], table.shape[1]), lambda t, f: table[ids[t], f])


def test_embedding(on_target):
    ids = np.array([[3, 0, 3], [6, 3, 1]])
    assert_like_torch(on_target(embedding), lambda table, ids: table[ids], normal(7, 21), ids)


@pytest.mark.parametrize("bad", [-1, 7, 2**40, -(2**63)])
def test_a_bad_index_is_an_error_on_the_cpu_and_nan_on_cuda(bad):
    table, ids = normal(7, 21), np.array([[3, 0, 3], [6, bad, 1]])
    with pytest.raises(tvmops.InvalidArgumentError, match=rf"ids\[1, 1\] is {bad}, .* 0 to 6"):
        embedding.value_and_grad(table, ids)
    value, gradient = OnGpu(embedding, EMULATOR).value_and_grad(table, ids)
    assert np.isnan(value[ids == bad]).all() and np.isnan(gradient).any()
    assert_close(value[ids != bad], table[ids[ids != bad]])


def test_no_index_into_an_empty_table_is_valid():
    with pytest.raises(tvmops.InvalidArgumentError, match="no index is valid"):
        embedding.value_and_grad(np.zeros((0, 21)), np.array([0]))


def test_a_guarded_index_is_no_error(on_target):
    @tvmops.operator(x="rows cols", labels="int rows")
    def picked(x, labels):
        def element(r):
            valid = te.all(labels[r] >= 0, labels[r] < x.shape[1])
            return te.if_then_else(valid, te.exp(x[r, labels[r]]), 0)

        return te.compute(labels.shape, element)

    labels = np.array([2, -100, 2**40, 0, -(2**63), 5] * 4)
    for columns in (0, 5):
        x = normal(labels.size, columns)
        expected = np.exp(x) * (labels[:, None] == np.arange(columns))
        value, dx = on_target(picked).value_and_grad(x, labels)
        assert_close(value, expected.sum(1))
        assert_close(dx, expected)


def test_an_unguarded_read_past_the_end_is_an_error():
    @tvmops.operator(x="n")
    def shifted(x):
        return te.compute(x.shape, lambda i: x[i + 1])

    with pytest.raises(tvmops.InvalidArgumentError, match="reads outside x"):
        shifted.value_and_grad(normal(5))


def test_a_gradient_by_hand_may_shift_its_upstream():
    @tvmops.operator(x="n")
    def tail(x, *, skip=1):
        return te.compute((x.shape[0] - 1,), lambda i: x[i + 1])

    @tail.gradient
    def _(upstream, x, *, skip=1):
        return {"x": te.compute(x.shape, lambda i: te.if_then_else(i >= skip, upstream[i - 1], 0))}

    assert_like_torch(tail, lambda x: x[1:], normal(5))
    with pytest.raises(tvmops.InvalidArgumentError, match="reads outside upstream"):
        tail.value_and_grad(normal(5), skip=0)


@tvmops.operator(x="*rows cols", gain="cols", bias="cols")
def layer_norm(x, gain, bias):
    n, total = x.shape[1], of_rows(te.sum, x)
    centred = te.compute(x.shape, lambda r, c: x[r, c] - total[r] / n)
    squares = of_rows(te.sum, centred, lambda r, k, value: value * value)
    return te.compute(
        x.shape, lambda r, c: centred[r, c] * te.rsqrt(squares[r] / n + 1e-5) * gain[c] + bias[c]
    )


@tvmops.operator(x="*rows cols", gain="cols", bias="cols")
def batch_norm(x, gain, bias):
    n, total = x.shape[0], of_columns(te.sum, x)
    centred = te.compute(x.shape, lambda r, c: x[r, c] - total[c] / n)
    squares = of_columns(te.sum, centred, lambda k, c, value: value * value)
    return te.compute(
        x.shape, lambda r, c: centred[r, c] * te.rsqrt(squares[c] / n + 1e-5) * gain[c] + bias[c]
    )


@pytest.mark.parametrize(("op", "axis"), [(layer_norm, 1), (batch_norm, 0)], ids=["layer", "batch"])
def test_normalisation(op, axis):
    def reference(x, gain, bias):
        centred = x - x.mean(axis, keepdim=True)
        return centred * (centred.square().mean(axis, keepdim=True) + 1e-5).rsqrt() * gain + bias

    for rows, columns in [(0, 3), (3, 0), (300, 40), *SHAPES]:
        arrays = normal(rows, columns), normal(columns), normal(columns, seed=1)
        assert_like_torch(op, reference, *arrays)


def test_a_long_chain_of_reductions_is_derived_in_reasonable_time():
    def balanced(x):
        rows = of_rows(te.sum, x)
        columns = of_columns(te.sum, x, lambda k, c, value: value / rows[k])
        return te.compute(x.shape, lambda r, c: x[r, c] / rows[r] / columns[c])

    @tvmops.operator(x="rows cols")
    def sinkhorn(x):
        for _ in range(8):
            x = balanced(x)
        return x

    assert len(nests(gradient_program(sinkhorn, "x", x="float64"))) < 40


def test_the_gradient_of_a_convolution_sums_over_the_window():
    @tvmops.operator(x="n", w="window")
    def convolved(x, w):
        def element(i):
            return over(te.sum, w.shape[0], lambda k: x[i + k] * w[k])

        return te.compute((x.shape[0] - w.shape[0] + 1,), element)

    assert_like_torch(convolved, lambda x, w: x.unfold(0, 3, 1) @ w, normal(40), normal(3))
    gradient = expanded(gradient_program(convolved, "x", x="float64", w="float64")).results[1].value
    assert {n.args[1].extent.data for n in walk([gradient]) if n.is_reduction} == {"#window"}


def test_matmul():
    @tvmops.operator(a="m k", b="k n")
    def matmul(a, b):
        shape = a.shape[0], b.shape[1]
        return te.compute(shape, lambda i, j: over(te.sum, a.shape[1], lambda k: a[i, k] * b[k, j]))

    for m, k, n in [(2, 0, 3), (0, 2, 3), (1, 1, 1), (19, 131, 5), (5, 7, 131)]:
        assert_like_torch(matmul, torch.matmul, normal(m, k), normal(k, n))


@tvmops.operator(x="*rows cols", gain="cols")
def rms_norm(x, gain):
    squares = of_rows(te.sum, x, lambda r, k, value: value * value)
    return te.compute(
        x.shape, lambda r, c: x[r, c] * te.rsqrt(squares[r] / x.shape[1] + 1e-6) * gain[c]
    )


@tvmops.operator(x="*rows cols", labels="int *rows")
def cross_entropy(x, labels):
    top = of_rows(te.max, x)
    total = of_rows(te.sum, x, lambda r, k, value: te.exp(value - top[r]))
    return te.compute(labels.shape, lambda r: te.log(total[r]) + top[r] - x[r, labels[r]])


def test_plain_cross_entropy():
    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    for rows, columns in SHAPES:
        labels = np.arange(rows) * 7 % columns
        assert_like_torch(cross_entropy, reference, normal(rows, columns), labels)


@pytest.mark.parametrize(
    ("op", "types"),
    [
        (below_the_peak(CANCELLING["softmax"])[0], {"x": "float32"}),
        (rms_norm, {"x": "float32", "gain": "float32"}),
        (cross_entropy, {"x": "float32", "labels": "int64"}),
    ],
    ids=["softmax", "rms norm", "cross-entropy"],
)
def test_the_value_and_the_gradients_take_one_nest_over_the_input(op, types):
    wrt = (name for name, dtype in types.items() if dtype == "float32")
    found = nests(gradient_program(op, *wrt, **types))
    on_the_way = [i + 1 for i, nest in enumerate(found) if nest.across]
    alone = [nest for i, nest in enumerate(found) if i not in on_the_way]
    assert sum(any(len(node.axes) > 1 for node in walk(nest.values)) for nest in alone) == 1
