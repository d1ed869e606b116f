"""How time and memory grow where a careless compiler is quadratic, or copies.

python benchmarks/growth.py
"""

import os
import statistics
import tempfile
import tracemalloc

import numpy as np
import stages

import tvmops
from tvmops.timing import mean_seconds

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def seconds(call):
    call()
    return statistics.median(mean_seconds(call) for _ in range(15))


def once(call, *args, **options):
    return mean_seconds(lambda: call(*args, **options))


def first_loss():
    taken = once(tvmops.softmax_with_cross_entropy.value_and_grad, normal(4, 9), [0, 1, 2, 3])
    print(f"The first call of the loss: {taken:.1f} s")


def view_of_logits():
    logits, labels = normal(4, 129, 50257), RNG.integers(50257, size=(4, 128))
    loss = tvmops.softmax_with_cross_entropy
    for name, given in ("logits[:, :-1]", logits[:, :-1]), ("a copy", logits[:, :-1].copy()):
        taken = seconds(lambda given=given: loss.value_and_grad(given, labels))
        loss(given, labels)
        tracemalloc.start()
        loss(given, labels)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"The loss of {name}: {taken * 1e3:.1f} ms, and {peak / 1e3:.0f} kB of arrays")


def gathered_sums():
    for rows in 2**15, 2**18:  # Both are too large for a cache.
        x, places = normal(rows, 512), RNG.integers(rows, size=rows)
        taken = seconds(lambda x=x, places=places: stages.picked_sums.value_and_grad(x, places))
        print(f"Gathered sums of {rows} rows, with the gradient: {taken * 1e3:.1f} ms")


def compiles():
    for operator in stages.sinkhorn, stages.stencil:
        for steps in 20, 40, 80:
            taken = once(operator.value_and_grad, normal(40, 50), steps=steps)
            print(
                f"Compiling {steps} steps of {operator.__name__}, with the gradient: {taken:.1f} s"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TVMOPS_CACHE_DIR"]:
        for part in first_loss, view_of_logits, gathered_sums, compiles:
            part()
