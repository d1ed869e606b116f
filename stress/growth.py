"""Time and memory grow no faster than the rows, up to ten times the benchmark's."""

import functools
import gc
import sys
from collections.abc import Callable

import numpy as np

import tvmops
from tvmops.bench.memory import peak_added
from tvmops.timing import in_turns, mean_seconds

FACTOR = 10
# The benchmark's shapes that fit no cache. A smaller one would lose that advantage as it grew.
SHAPES = ((1024, 32000), (512, 50257), (256, 128256))
MOST_TIME, MOST_MEMORY = 1.5 * FACTOR, 1.1 * FACTOR
ROUNDS = 7

Call = Callable[[], object]


def call_of(rows: int, classes: int) -> Call:
    rng = np.random.default_rng(0)
    logits, labels = rng.random((rows, classes), np.float32), rng.integers(classes, size=rows)
    return functools.partial(tvmops.softmax_with_cross_entropy.value_and_grad, logits, labels)


def costs(calls: tuple[Call, Call], rounds: int) -> tuple[list[float], list[int]]:
    """Return each call's least time, since a first one compiles, and the memory that it adds."""
    times = in_turns(dict(enumerate(calls)), mean_seconds, rounds)
    gc.collect()
    return list(map(min, times.values())), [peak_added(call)[0] for call in calls]


def check(rows: int, classes: int) -> bool:
    calls = call_of(rows, classes), call_of(FACTOR * rows, classes)
    (short, long), (small, large) = costs(calls, ROUNDS)
    passed = long <= MOST_TIME * short and large <= MOST_MEMORY * small
    print(
        f"{rows}x{classes}, then {FACTOR} times the rows: {short * 1e3:.0f} to {long * 1e3:.0f} ms "
        f"({long / short:.1f}x), {small / 1e6:.0f} to {large / 1e6:.0f} MB "
        f"({large / small:.1f}x): {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    results = [check(*shape) for shape in SHAPES]
    sys.exit(not all(results))
