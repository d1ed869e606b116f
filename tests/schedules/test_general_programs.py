"""Structures that no built-in operator has still give right results."""

from functools import partial

import numpy as np
import pytest
from schedule_tools import compile_program, emulate, program_of, run

from tvmops.ir.cutting import cut
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import (
    Buffer,
    apply,
    argument,
    axes_of,
    const,
    load,
    reduce,
    select,
)
from tvmops.passes.hoist import hoisted
from tvmops.schedules.cpu.schedule import Machine

SHAPE = (argument("rows"), argument("columns"))
R, C = axes_of(SHAPE)
OTHER = axes_of((SHAPE[0], SHAPE[0]))[1]
X = Buffer("x", "float64", SHAPE)
x = load(X, (R, C))
EXP = apply("exp", x - reduce("amax", x, C))

CASES = {
    "centred columns": ((R, C), x - reduce("sum", x, R), lambda a: a - a.sum(0)),
    "elementwise": ((R, C), apply("tanh", x), np.tanh),
    "first column": (
        (R,),
        select(SHAPE[1] > 0, load(X, (R, const(0))), 0) + 1,
        lambda a: a[:, :1].sum(1) + 1,
    ),
    "two dependent sums": (
        (R, C),
        x / reduce("sum", apply("abs", x - reduce("sum", x, C) + 9), C),
        lambda a: a / abs(a - a.sum(1, keepdims=True) + 9).sum(1, keepdims=True),
    ),
    "plain softmax": (
        (R, C),
        EXP / reduce("sum", EXP, C),
        lambda a: np.exp(a) / np.exp(a).sum(1, keepdims=True),
    ),
    "transpose": ((C, R), x, lambda a: a.T),
    "all pairs of rows": ((R, OTHER), reduce("sum", x * load(X, (OTHER, C)), C), lambda a: a @ a.T),
    "least row maximum": (
        (),
        reduce("amin", reduce("amax", x, C), R) * 2,
        lambda a: 2 * a.max(1, initial=-np.inf).min(initial=np.inf),
    ),
    # With a fused multiply-add, the largest element would be off by the product's rounding.
    "scaled gap": (
        (R, C),
        apply("exp", x * 1e20 - reduce("amax", x * 1e20, C)),
        lambda a: 1.0 * (a == a.max(1, keepdims=True, initial=-np.inf)),
    ),
}


@pytest.mark.parametrize("target", ["cpu", "emulated cuda"])
@pytest.mark.parametrize("case", CASES)
def test_a_general_program(case, target):
    axes, value, reference = CASES[case]
    result = Buffer("y", "float64", tuple(axis.extent for axis in axes))
    traced = program_of(
        ("x", "y", "rows", "columns"), hoisted(cut(Function((Stage(result, axes, value),))))
    )
    call = (
        partial(run, compile_program(traced, Machine(4, 2))) if target == "cpu" else emulate(traced)
    )
    for shape in [(0, 3), (3, 0), (1, 1), (9, 5), (6, 131), (2, 16391)]:
        a = np.random.default_rng(0).normal(size=shape)
        expected = reference(a)
        found = np.full(expected.shape, np.nan)
        call(a, found, *shape)
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12, equal_nan=False)
