"""The checks pass every operator, and fail each one once its results are slightly wrong."""

import functools
import itertools

import numpy as np
import pytest
from operators import EVERY, EXAMPLES, PRODUCTS

import tvmops
from tvmops.check import sizes
from tvmops.check.cases import Cases
from tvmops.check.emulator import Emulator
from tvmops.check.suite import Suite
from tvmops.cli.selection import declared
from tvmops.errors import MismatchError


def short(name):
    return name.rpartition(":")[2]


each_operator = pytest.mark.parametrize("name", EVERY, ids=short)


@pytest.fixture
def library(bundle_folder, library_folder):
    return tvmops.load(bundle_folder)._operators | tvmops.load(library_folder)._operators


@each_operator
def test_on_the_cpu(library, name):
    suite = Suite(library[short(name)], seed=1)
    if name in EXAMPLES.values():  # The bundle's own samples are small. These reach every rule.
        suite._cases = Cases(declared(name), 1, {})
    for group in suite.groups[:2]:
        assert suite.run(group).failures == ()


@pytest.mark.thorough
@pytest.mark.parametrize("name", PRODUCTS, ids=short)
def test_products(name):
    tvmops.check_operator(declared(name))


def test_check_operator_takes_a_bundles_operators(library):
    tvmops.check_operator(library["scale"])
    tvmops.check_operator(library["focal_loss"])


@each_operator
def test_under_cuda_emulation(name, monkeypatch):
    # Each way to broadcast costs four kernels.
    rows = [(shape, other) for shape, other in sizes._BROADCASTS if other == shape[1:] != ()]
    monkeypatch.setattr(sizes, "_BROADCASTS", rows)
    suite = Suite(declared(name), Emulator())
    outcome = suite.run(suite.groups[0])
    assert outcome.failures == ()
    assert outcome.calls >= 4


class Spoiled:
    """An operator with a fault put into some of its results."""

    def __init__(self, operator, **faults):
        self._operator, self._signature, self._faults = operator, operator._signature, faults

    def _spoil(self, what, array):
        return np.asarray(self._faults.get(what, np.asarray)(array), array.dtype)

    def __call__(self, **arguments):
        return self._spoil("value", self._operator(**arguments))

    def value_and_grad(self, **arguments):
        value, (*others, last) = self._operator.value_and_grad(**arguments)
        return self._spoil("fused_value", value), (*others, self._spoil("gradient", last))

    def vjp(self, **arguments):
        value, pullback = self._operator.vjp(**arguments)
        return value, lambda g: tuple(self._spoil("two_pass", found) for found in pullback(g))


def failures(operator, count=6, **faults):
    """Return the types of what fails, over the first few cases."""
    suite = Suite(operator)
    first = list(itertools.islice(suite._cases.of(suite.groups[0]), count))
    suite._placed, suite._cases.of = Spoiled(operator, **faults), lambda *_: first
    return [type(failure) for failure in suite.run(suite.groups[0]).failures]


def off_by(share):
    return functools.partial(np.multiply, np.float32(1 + share))


@each_operator
def test_a_small_fault_in_any_result_fails(library, name):
    operator = library[short(name)]
    assert failures(operator) == []
    # A divergence and its gradient are several times smaller than the terms that they sum.
    share = 1e-3 if short(name) == "distillation" else 1e-4
    for what in "value", "fused_value":
        assert failures(operator, **{what: off_by(share)}) == [MismatchError]
    for what in "gradient", "two_pass":
        assert failures(operator, **{what: off_by(share)}) == [tvmops.GradientError]


FAULTS = {
    "loss off by 3e-5": {"fused_value": off_by(3e-5)},
    "tiny entries lost": {"gradient": lambda gradient: gradient * (abs(gradient) > 1e-12)},
    "NaN": {"gradient": lambda gradient: np.where(gradient < 0, np.nan, gradient)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_loss_fails(library, fault):
    assert failures(library["softmax_with_cross_entropy"], 14, **FAULTS[fault])
