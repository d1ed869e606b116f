"""Logits of more than 2^32 elements give the right last row, under each way of looping."""

import math
import sys
import time

import ml_dtypes
import numpy as np

from tvmops import softmax_with_cross_entropy as loss
from tvmops.bench.memory import recorded_bytes

# The classes are on axis 1. In each shape the whole last row lies beyond element 2^32.
SHAPES = {
    "wide rows": (2**32 // 50257 + 2, 50257),
    "narrow rows": (2**32 // 90 + 2, 90),
    "huge rows": (2**32 // 1_000_003 + 2, 1_000_003),
    "strided rows": (2**32 // (150 * 4099) + 2, 150, 4099),
}
NEEDED_BYTES = 10e9  # The logits in bfloat16, which the gradient overwrites, and each row's loss.
LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 2e-5 + 2**-8  # With one rounding to bfloat16.


def exact(row: np.ndarray, label: int) -> tuple[float, np.ndarray]:
    exponentials = np.exp(row.astype(np.float64))
    gradient = exponentials / exponentials.sum()
    value = -math.log(gradient[label])
    gradient[label] -= 1
    return value, gradient


def error(found: np.ndarray, wanted: np.ndarray | float) -> float:
    return float(np.abs(np.asarray(found, np.float64) / wanted - 1).max())


def check(name: str, logits: np.ndarray) -> bool:
    """All rows but the last are zeros, so an index that wrapped would read or spoil one."""
    rows, classes = np.moveaxis(logits, 1, -1), logits.shape[1]
    labels = np.zeros(rows.shape[:-1], np.int64)
    first, last = (0,) * labels.ndim, (-1,) * labels.ndim
    logits.view(np.uint16).fill(0)
    rows[last], labels[last] = np.random.default_rng(0).standard_normal(classes), classes - 1
    wanted = {row: exact(rows[row], labels[row]) for row in (first, last)}

    options = {"axis": 1, "reduction": "none"}
    loss(logits[:1], labels[:1], **options), loss.value_and_grad(logits[:1], labels[:1], **options)
    start = time.perf_counter()
    plain = loss(logits, labels, **options)
    fused, _ = loss.value_and_grad(logits, labels, **options, out=logits)
    seconds = time.perf_counter() - start

    of_values = [error(values[last], wanted[last][0]) for values in (plain, fused)]
    of_values += [error(values.ravel()[:-1], wanted[first][0]) for values in (plain, fused)]
    of_value = np.max(of_values)
    of_gradient = np.max([error(rows[row], gradient) for row, (_, gradient) in wanted.items()])
    passed = bool(of_value <= LOSS_TOLERANCE and of_gradient <= GRADIENT_TOLERANCE)
    print(
        f"{name}, {'x'.join(map(str, logits.shape))}: relative error {of_value:.1e} in the loss "
        f"and {of_gradient:.1e} in the gradient, {seconds:.1f} s for both calls: "
        f"{'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def main() -> bool:
    if recorded_bytes("MemAvailable", "/proc/meminfo") < NEEDED_BYTES:
        sys.exit(f"Logits of 2^32 elements need {NEEDED_BYTES / 1e9:.0f} GB of free memory.")
    memory = np.empty(max(map(math.prod, SHAPES.values())), ml_dtypes.bfloat16)
    results = [check(n, memory[: math.prod(s)].reshape(s)) for n, s in SHAPES.items()]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
