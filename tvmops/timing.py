"""Times calls by the host's clock, for the benchmark, the tuner and the scripts."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def mean_seconds(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def median_seconds(call: Callable[[], object], duration: float) -> float:
    """Make a warm call, then timed ones for `duration`. Each includes freeing its results."""
    clock = time.perf_counter
    times: list[float] = []
    with no_collection():
        call()
        deadline = clock() + duration
        while not times or clock() < deadline:
            start = clock()
            call()
            times.append(clock() - start)
    return statistics.median(times)


def in_turns(
    contenders: Mapping[K, T],
    measure: Callable[[T], float],
    rounds: int,
    *,
    alternate: bool = False,
    round_done: Callable[[], object] = lambda: None,
) -> dict[K, list[float]]:
    """Measure each once in every round, so that a change in the machine's speed falls on all alike.

    With `alternate`, every second round goes backward, so that none gains from its place.
    """
    times: dict[K, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(times) if alternate and number % 2 else times:
            times[name].append(measure(contenders[name]))
        round_done()
    return times


def medians(times: Mapping[K, list[float]]) -> dict[K, float]:
    return {name: statistics.median(own) for name, own in times.items()}


@contextmanager
def no_collection() -> Iterator[None]:
    """Keep the garbage collector's pauses out of the times."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
