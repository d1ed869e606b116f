"""Random expression graphs have PyTorch's values and gradients, at sizes that reach each rule."""

import math

import numpy as np
import pytest
from random_graphs import Graph, scattered_in_memory

from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu

# Depth, rows and columns.
SMALL = [(2, 0, 3), (2, 3, 0), (0, 2, 2), (1, 1, 1), (3, 1, 9), (2, 5, 1), (3, 19, 5), (2, 11, 131)]
LARGE = [(2, 45, 37), (1, 2, 65541), (1, 8300, 3)]
MOST_ELEMENTS = 200_000
TOLERANCE = 1e-10  # Of an array's largest element: a graph's terms may cancel.


def assert_close(found, expected, subject):
    assert np.isfinite(expected).all(), subject
    atol = TOLERANCE * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol, err_msg=subject, strict=True)


def compare(graph, operator, shapes, forward=False):
    rng, steps = np.random.default_rng(graph.seed), graph.steps()
    for shape in shapes:
        sizes = dict(zip(("depth", "rows", "cols"), shape, strict=True))
        elements = math.prod(sizes[name] for name in graph.layout.values())
        if elements > MOST_ELEMENTS:
            continue
        arrays = graph.inputs(rng, **sizes)
        expected, pullback = graph.in_torch(arrays)
        subject = f"at {sizes} of {graph.layout}:\n{steps}"
        views = [scattered_in_memory(rng, array) for array in arrays]
        if forward:
            for found, exact in zip(operator(*views), expected, strict=True):
                assert_close(found, exact, f"a value alone {subject}")
        ones = [np.ones_like(e) if e.dtype.kind == "f" else None for e in expected]
        some = tuple(
            None if u is None or rng.random() < 0.2 else rng.normal(size=u.shape) for u in ones
        )
        for given, upstream in (views, some), (arrays, None):
            values, gradients = operator.value_and_grad(*given, wrt=graph.floats, upstream=upstream)
            for found, exact in zip(values, expected, strict=True):
                assert_close(found, exact, f"a value {subject}")
            wanted = pullback(upstream or ones)
            for name, found, gradient in zip(graph.floats, gradients, wanted, strict=True):
                assert_close(found, gradient, f"the gradient of {name} {subject}")


@pytest.mark.parametrize("seed", range(12))
def test_on_the_cpu(seed):
    graph = Graph(seed)
    compare(graph, graph.operator, SMALL + LARGE, forward=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(24, 27))
def test_under_cuda_emulation(seed):
    graph = Graph(seed)
    compare(graph, OnGpu(graph.operator, Emulator()), SMALL + LARGE)
