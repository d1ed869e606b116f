"""Many calls of each kind leave no memory, threads or file handles behind."""

import contextlib
import gc
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from tvm import te

import tvmops
import tvmops.torch
from tvmops.bench.memory import recorded_bytes, release_free_pages

CALLS = 100_000
SLOW_CALLS = 5_000  # For a call that takes a millisecond.
STRETCHES = 5  # One more comes first, to compile and to fill the caches that have a limit.
MOST_BYTES = 512 << 10  # Less than a leak of one pointer in each of CALLS.
SETTLE_SECONDS = 0.05  # A pool's threads end a moment after the thread that owned them.

LOSS = tvmops.softmax_with_cross_entropy
RNG = np.random.default_rng(0)
LARGE, LARGE_LABELS = RNG.random((64, 1000), np.float32), RNG.integers(3, size=64)
X, LABELS = LARGE[:8, :10].copy(), LARGE_LABELS[:8]


def changing(n: int) -> object:
    """No two calls have the same options, and few have the same shape."""
    rows, classes, reduction = 1 + n % 61, 3 + n % 199, ("mean", "sum", "none")[n % 3]
    options = {"label_smoothing": n / (2 * CALLS), "reduction": reduction}
    return LOSS.value_and_grad(LARGE[:rows, :classes], LARGE_LABELS[:rows], **options)


def traced_again(n: int) -> object:
    """What an object holds may change unseen, so the function is traced for each call."""
    held = types.SimpleNamespace(factor=2.0)
    return tvmops.transform(lambda a: held.factor * te.exp(a), X)


def failing(n: int) -> None:
    """The kernel refuses a label, or the checks before it refuse a shape."""
    with contextlib.suppress(tvmops.InvalidArgumentError):
        LOSS.value_and_grad(X, LABELS + 10 + n if n % 2 else LABELS[1:])
        raise AssertionError("the call did not fail")


def from_a_new_thread(n: int) -> None:
    thread = threading.Thread(target=LOSS, args=(LARGE, LARGE_LABELS))
    thread.start()
    thread.join()


def autograd(n: int) -> None:
    logits = torch.tensor(X, requires_grad=True)
    tvmops.torch.cross_entropy(logits, torch.from_numpy(LABELS)).backward()


def linear_autograd(n: int) -> None:
    hidden, matrix = (torch.tensor(X, requires_grad=True) for _ in range(2))
    tvmops.linear_cross_entropy(hidden, matrix, torch.from_numpy(LABELS)).backward()


def kinds(bundle: str) -> Iterator[tuple[str, int, Callable[[int], object]]]:
    bundled, linear = tvmops.load(bundle).softmax, tvmops.linear_cross_entropy
    yield "value", CALLS, lambda n: LOSS(X, LABELS)
    yield "value_and_grad on threads", CALLS, lambda n: LOSS.value_and_grad(LARGE, LARGE_LABELS)
    yield "vjp", CALLS, lambda n: LOSS.vjp(X, LABELS)[1](float(n))
    yield "a fresh lambda", CALLS, lambda n: tvmops.transform(lambda a: a * te.exp(a), X)
    yield "changing shapes and options", CALLS, changing
    yield "a bundle", CALLS, lambda n: bundled.value_and_grad(X)
    yield "failing", CALLS, failing
    yield "PyTorch's autograd", CALLS, autograd
    yield "linear_cross_entropy", CALLS, lambda n: linear.value_and_grad(X, X, LABELS)
    yield "linear_cross_entropy with autograd", SLOW_CALLS, linear_autograd
    yield "traced each time", SLOW_CALLS, traced_again
    yield "each from a new thread", SLOW_CALLS, from_a_new_thread
    yield "the bundle loaded each time", SLOW_CALLS, lambda n: tvmops.load(bundle).softmax(X)


def usage() -> tuple[int, int, int]:
    """Return the resident bytes, threads and files, once all that can be freed is."""
    gc.collect()
    release_free_pages()
    threads, files = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return recorded_bytes("VmRSS"), threads, files


def check(name: str, count: int, call: Callable[[int], object]) -> bool:
    """A leak goes on growing. One step is forgiven, as a table of Python's may double once."""
    held, start, length = [], time.perf_counter(), count // STRETCHES
    for first in range(0, count + length, length):
        for n in range(first, first + length):
            call(n)
        time.sleep(SETTLE_SECONDS)
        held.append(usage())
    memory, threads, files = np.subtract(held[-1], held[0])
    largest_step = np.diff([resident for resident, _, _ in held]).max()
    passed = memory - largest_step <= MOST_BYTES and threads <= 0 and files <= 0
    print(
        f"{count:,} calls, {name}: {memory / 1024:+.0f} KiB ({largest_step / 1024:+.0f} in one "
        f"step), {threads:+} threads, {files:+} file handles, in "
        f"{time.perf_counter() - start:.0f} s: {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def main() -> bool:
    with tempfile.TemporaryDirectory() as bundle:
        words = ["build", "softmax", "--target", "native", "--dtype", "float32", "-o", bundle]
        subprocess.run([sys.executable, "-m", "tvmops", *words], check=True, capture_output=True)
        results = [check(*kind) for kind in kinds(bundle)]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
