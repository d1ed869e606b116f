"""Time and memory grow no faster than the rows, up to ten times the benchmark's."""

import functools
import sys
import timeit
from collections.abc import Callable

import numpy as np
from usage import peak_bytes, reset_peak, usage

import tvmops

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


def added_bytes(call: Call) -> int:
    """Return the most memory that a call adds, with its gradient."""
    before = usage().resident_bytes
    reset_peak()
    call()
    return peak_bytes() - before


def check(rows: int, classes: int) -> bool:
    calls = call_of(rows, classes), call_of(FACTOR * rows, classes)
    # The two take turns, so that both meet the same load. The first round compiles.
    rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(ROUNDS)]
    (short, long), (small, large) = np.min(rounds, axis=0), map(added_bytes, calls)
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
