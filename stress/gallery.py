"""For each declaration of the gallery, ten times the data takes about ten times as much."""

import functools
import sys
from pathlib import Path

from growth import FACTOR, costs

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from gallery_sizes import SIZES, inputs_of, operator_of

MOST = 1.3 * FACTOR
# The smaller call is made at least this large, or it would gain from a cache that the other cannot.
SMALLEST_BYTES = 48e6
NOISE_BYTES = 4e6  # A huge page for each thread.
# Their work or their states outgrow the caches already.
DEAR = ("algebra:matmul", "algebra:triangular_matmul", "algebra:conv1d", "scans:selective_scan")
ROUNDS = 5


def call_of(entry, times):
    """The first axis grows, and so do the counts of bags and edges."""
    operator, ((first, *rest), others) = operator_of(entry), SIZES[entry]
    axes = operator._signature.leader.axes
    square = axes.count(axes[0]) == 2
    shape = (round(first * times**0.5),) * 2 if square else (first * times, *rest)
    grown = {name: n * times if name in ("bags", "edges") else n for name, n in others.items()}
    inputs = inputs_of(operator, shape, grown)
    if entry.endswith("argmax"):
        return functools.partial(operator, **inputs)
    wrt = tuple(name for name, array in inputs.items() if array.dtype.kind == "f")
    return functools.partial(operator.value_and_grad, **inputs, wrt=wrt)


def check(entry):
    given = sum(array.nbytes for array in inputs_of(operator_of(entry), *SIZES[entry]).values())
    times = 1 if entry in DEAR else max(round(SMALLEST_BYTES / given), 1)
    calls = call_of(entry, times), call_of(entry, times * FACTOR)
    (short, long), (small, large) = costs(calls, ROUNDS)
    work = FACTOR**0.5 if entry.endswith("triangular_matmul") else 1  # Its terms are n^3.
    passed = long <= MOST * work * short and large <= MOST * (small + NOISE_BYTES)
    print(
        f"{entry:32} {short * 1e3:5.0f} to {long * 1e3:5.0f} ms ({long / short:4.1f}x), "
        f"{small / 1e6:4.0f} to {large / 1e6:5.0f} MB: {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    results = [
        check(entry) for entry in SIZES if entry.partition(":")[2] in sys.argv or not sys.argv[1:]
    ]
    sys.exit(not all(results))
