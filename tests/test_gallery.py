"""The gallery's declarations, against their PyTorch twins."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from declaring import assert_like_torch

import tvmops
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.runtime.options import check_options

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from gallery_sizes import FOLDER, RANDOM, SIZES, inputs_of, operator_of

ON_CUDA = ("reductions:middle_max", "scans:advantages", "routing:message_passing", "routing:router")


def assert_like_its_twin(entry, target=lambda op: op):
    """The sizes fill no vector evenly, and leave one axis under a vector."""
    operator, (shape, others) = operator_of(entry), SIZES[entry]
    options = check_options(operator._signature, {"p": 0.0} if entry in RANDOM else {})
    for sides in (3, 5, 19, 37), (2, 35, 9, 8):
        small = sides[-len(shape) :]
        axes = operator._signature.leader.axes
        small = [
            small[axes.index(a)] if len(axes) == len(small) else n
            for a, n in zip([*axes] * 2, small, strict=False)
        ]
        small[-1] = int(axes[-1]) if axes[-1].isdigit() else small[-1]
        arrays = inputs_of(
            operator, tuple(small), {a: min(n, 21) for a, n in others.items()}, "float64"
        )
        twin = partial(operator._parts["torch"], torch)
        assert_like_torch(target(operator), twin, *arrays.values(), **options)


@pytest.mark.parametrize("entry", SIZES)
def test_on_the_cpu(entry):
    assert_like_its_twin(entry)


@pytest.mark.parametrize(
    "entry", [pytest.param(e, marks=[pytest.mark.thorough] * (e not in ON_CUDA)) for e in SIZES]
)
def test_under_cuda_emulation(entry):
    assert_like_its_twin(entry, lambda op: OnGpu(op, Emulator()))


@pytest.mark.thorough
@pytest.mark.parametrize("entry", SIZES)
def test_the_checker_passes(entry):
    tvmops.check_operator(operator_of(entry))


def test_every_declaration_is_timed():
    sources = "".join(file.read_text() for file in FOLDER.glob("*.py"))
    assert sources.count("@tvmops.operator") == len(SIZES)
