"""The yardstick: reads the first float input once and writes a fresh array of its size."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tvmops.bench.task import Task, TimedCall

BYTES_PER_THREAD = 2**20  # Less is copied sooner than a thread wakes.


def prepare(task: Task) -> TimedCall:
    source = task.inputs()[task.leader].reshape(-1).view(np.uint8)
    threads = max(min(task.threads, source.size // BYTES_PER_THREAD), 1)
    step = -(-source.size // threads)
    own, *others = (slice(start, start + step) for start in range(0, source.size, step))
    pool = ThreadPoolExecutor(threads)

    def run() -> tuple[np.ndarray]:
        target = np.empty_like(source)
        pending = [pool.submit(np.copyto, target[part], source[part]) for part in others]
        np.copyto(target[own], source[own])
        for future in pending:
            future.result()
        return (target,)

    return TimedCall(run)
