"""Structures that no built-in operator has still give right results."""

import numpy as np
import pytest
from schedule_tools import compile_program, run

from tvmops.compiler.graph import Buffer, Store, apply, argument, axes_of, load, reduce
from tvmops.compiler.program import Program
from tvmops.schedules.cpu.schedule import Machine

SHAPE = (argument("rows"), argument("columns"))
R, C = axes_of(SHAPE)
OTHER = axes_of((SHAPE[0], SHAPE[0]))[1]
X = Buffer("x", "float64", SHAPE)
x = load(X, (R, C))

CASES = {
    "centred columns": ((R, C), x - reduce("sum", x, R), lambda a: a - a.sum(0)),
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


@pytest.mark.parametrize("case", CASES)
def test_a_general_program(case):
    axes, value, reference = CASES[case]
    result = Buffer("y", "float64", tuple(axis.extent for axis in axes))
    traced = Program(("x", "y", "rows", "columns"), (Store(result, axes, value),))
    compiled = compile_program(traced, Machine(4, 2))
    for shape in [(0, 3), (3, 0), (1, 1), (9, 5), (6, 131)]:
        a = np.random.default_rng(0).normal(size=shape)
        expected = reference(a)
        found = np.full(expected.shape, np.nan)
        run(compiled, a, found, *shape)
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12, equal_nan=False)
