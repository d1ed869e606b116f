import numpy as np
import pytest
from schedule_tools import compile_program, run

from tvmops.compiler.graph import Buffer, Store, apply, argument, axes_of, load
from tvmops.compiler.program import Program
from tvmops.runtime.processor import runnable_levels
from tvmops.schedules.cpu import RULES
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.schedule import Machine

EXACT = {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
ROUNDINGS_ALLOWED = 3


def whole_range(dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    info = np.finfo(dtype)
    edge = np.log(info.max).astype(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.tiny / 8]
    parts = [
        np.frombuffer(rng.bytes(200_000 * size), dtype),
        rng.uniform(-1.1 * edge, 1.1 * edge, 100_000).astype(dtype),
        rng.uniform(-2, 2, 100_000).astype(dtype),
        np.array([*special, np.nextafter(edge, 0), edge, np.nextafter(edge, np.inf)], dtype),
    ]
    return np.concatenate(parts)


@pytest.mark.parametrize("level", runnable_levels())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_each_function_is_right_over_its_whole_range(dtype, level):
    shape = (argument("rows"), argument("columns"))
    axes = axes_of(shape)
    element = load(Buffer("x", dtype, shape), axes)
    stores = tuple(Store(Buffer(f, dtype, shape), axes, apply(f, element)) for f in FUNCTIONS)
    traced = Program(("x", *FUNCTIONS, "rows", "columns"), stores)
    rules = {"wide_rows": RULES["wide_rows"]}
    x = whole_range(dtype)
    results = {name: np.empty_like(x) for name in FUNCTIONS}
    run(compile_program(traced, Machine(8, 1), level, rules), x, *results.values(), 1, x.size)

    info = np.finfo(dtype)
    for name, found in results.items():
        exact = (EXACT.get(name) or getattr(np, name))(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
        close = abs(found - exact) <= ROUNDINGS_ALLOWED * info.eps * abs(exact) + 4 * info.tiny
        wrong = ~(same | (close & np.isfinite(rounded)))
        assert not wrong.any(), (name, x[wrong][:3], found[wrong][:3])
