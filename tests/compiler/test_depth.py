"""Long chains of stages: their code, time and memory grow no faster than their length."""

import time
import tracemalloc

import numpy as np
import pytest
import torch
from declaring import assert_like_torch, normal, of_columns, of_rows, over

import tvmops
from tvmops import Static, te
from tvmops.check.interpreter import Interpreter
from tvmops.frontend.recording import MOST_STAGES
from tvmops.ir.graph import walk
from tvmops.passes.fuse import nests
from tvmops.runtime.parameters import result_slot
from tvmops.runtime.variant import Variant
from tvmops.schedules import cuda
from tvmops.schedules.choice import choose
from tvmops.schedules.cuda.kernels import kernels


def diffused(u):
    def element(r, c):
        left = te.if_then_else(c > 0, u[r, c - 1], 0)
        right = te.if_then_else(c + 1 < u.shape[1], u[r, c + 1], 0)
        return 0.5 * u[r, c] + 0.25 * (left + right)

    return te.compute(u.shape, element)


def balanced(x):
    rows = of_rows(te.sum, x)
    scaled = te.compute(x.shape, lambda r, c: x[r, c] / rows[r])
    columns = of_columns(te.sum, scaled)
    return te.compute(x.shape, lambda r, c: scaled[r, c] / columns[c])


def bent(x):
    return te.compute(x.shape, lambda r, c: x[r, c] - 0.001 * x[r, c] * x[r, c])


def torch_diffused(x):
    padded = torch.nn.functional.pad(x, (1, 1))
    return 0.5 * x + 0.25 * (padded[:, :-2] + padded[:, 2:])


def torch_balanced(x):
    scaled = x / x.sum(1, keepdim=True)
    return scaled / scaled.sum(0)


CHAINS = {
    "stencil": (diffused, torch_diffused, 20),
    "sinkhorn": (balanced, torch_balanced, 3),
    "elementwise": (bent, lambda x: x - 0.001 * x * x, 40),
}


@tvmops.operator(x="rows cols")
def chain(x, *, kind: str, steps: Static[int]):
    for _ in range(steps):
        x = CHAINS[kind][0](x)
    return x


def program(kind, steps, wrt=("x",)):
    return chain._program(Variant((("x", "float64"),), (), wrt, (("kind", kind), ("steps", steps))))


@pytest.mark.parametrize("kind", CHAINS)
def test_a_chain_and_its_gradient(kind, on_target):
    def reference(x, kind, steps):
        for _ in range(steps):
            x = CHAINS[kind][1](x)
        return x

    for shape in (20, 3), (5, 70):
        assert_like_torch(
            on_target(chain), reference, np.exp(normal(*shape)), kind=kind, steps=CHAINS[kind][2]
        )


@pytest.mark.parametrize("kind", CHAINS)
def test_the_code_of_a_chain_grows_with_its_steps(kind):
    def size(steps):
        return sum(len(walk(nest.values)) for nest in nests(program(kind, steps).function))

    assert size(120) < 2.5 * size(60)


def test_a_guarded_stencil_needs_no_check():
    assert program("stencil", 20).spec.bounds == ()


def test_the_steps_of_an_iteration_share_their_code_and_their_memory():
    def described(steps):
        functions, description = kernels(
            choose(traced := program("stencil", steps), cuda.rules_for(traced)), {}
        )
        return len(functions), description.for_sizes(
            {"#rows": 64, "#cols": 1024, "@shared_limit": 0}
        ).workspace_bytes

    assert described(20) == described(40)
    assert described(20)[1] <= 4 * 64 * 1024 * 8


@pytest.mark.parametrize("by", ["te", "topi"])
def test_too_many_stages_are_refused_at_once(by):
    from tvm import topi

    @tvmops.operator(x="rows cols")
    def endless(x):
        for _ in range(10**9 if by == "te" else MOST_STAGES + 1):
            x = bent(x) if by == "te" else topi.cpp.transpose(x, [1, 0])
        return x

    start = time.process_time()
    with pytest.raises(
        tvmops.UnsupportedError, match=f"^endless: .* more than {MOST_STAGES} stages"
    ):
        endless(normal(2, 2))
    assert time.process_time() - start < 60  # It would otherwise never end.


def test_the_interpreter_holds_stages_and_not_their_loops():
    @tvmops.operator(a="m k", b="k n")
    def product(a, b):
        shape = a.shape[0], b.shape[1]
        return te.compute(shape, lambda i, j: over(te.sum, a.shape[1], lambda k: a[i, k] * b[k, j]))

    a, b = normal(256, 256), normal(256, 256, seed=1)
    traced = product._program(Variant((("a", "float64"), ("b", "float64"))))
    tracemalloc.start()
    found = Interpreter(traced, {"#m": 256, "#k": 256, "#n": 256}).run({"a": a, "b": b})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found[result_slot(0)].value, a @ b, atol=1e-12)
    assert peak < 256**3 * 8 / 4
