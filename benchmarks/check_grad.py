"""Times `check_grad` beside PyTorch's `gradcheck`, and with `directions` on large logits."""

import time
import tracemalloc

import numpy as np
import torch

import tvmops
from tvmops.timing import in_turns, mean_seconds

LOSS = tvmops.softmax_with_cross_entropy
REPEATS = 9


def batch(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, classes), np.float32), rng.integers(classes, size=rows)


def elementwise() -> None:
    logits, labels = batch(32, 100)
    tensors = torch.tensor(logits, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    checks = {
        "ours": lambda: tvmops.check_grad(LOSS, (logits, labels)),
        "theirs": lambda: torch.autograd.gradcheck(torch.nn.functional.cross_entropy, tensors),
    }
    ours, theirs = map(min, in_turns(checks, mean_seconds, REPEATS).values())  # The first compiles.
    print(
        f"32x100, each element: check_grad {ours * 1e3:.0f} ms, gradcheck {theirs * 1e3:.0f} ms, "
        f"{theirs / ours:.1f}x faster (target 3x)"
    )


def directions() -> None:
    logits, labels = batch(512, 50257)
    tracemalloc.start()
    start = time.perf_counter()
    report = tvmops.check_grad(LOSS, (logits, labels), directions=8)
    seconds = time.perf_counter() - start
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"512x50257, {report.checked} directions: {seconds:.1f} s, at most {peak / 1e6:.0f} MB, "
        f"{peak / (8 * logits.size):.1f}x the logits in float64"
    )


if __name__ == "__main__":
    elementwise()
    directions()
