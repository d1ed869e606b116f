"""The coordinator: gives each contender its turns, one at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from tvmops.bench.agreement import difference
from tvmops.bench.arithmetic import product_operations
from tvmops.bench.contenders import COPY, Contender, takes_part
from tvmops.bench.result import Result
from tvmops.bench.serve import MEMORY, Absent
from tvmops.bench.task import Task
from tvmops.bench.worker import Worker
from tvmops.errors import UnavailableError
from tvmops.timing import in_turns, medians

# Many short turns, so that a change in the machine's speed falls on all contenders alike.
ROUNDS = 7
TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.03  # A thread pool spins for some milliseconds before it sleeps.


@contextmanager
def started(lineup: Sequence[Contender], threads: int) -> Iterator[list[Worker]]:
    """Yield a worker for each contender, and end them however the block ends."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Worker(c, threads))) for c in lineup]


def measure(workers: Sequence[Worker], task: Task, round_done: Callable[[], None]) -> Result:
    """Check each peer's results against ours, then take the median of each contender's turns."""
    work = replace(task.workload, wrt=task.wrt, gradient=bool(task.wrt))
    workers = [worker for worker in workers if takes_part(worker.contender, task)]
    differences, absent = _prepare(workers, task)
    ready = {w.contender.name: w for w in workers if w.contender.name not in absent}
    seconds = medians(in_turns(ready, _turn, ROUNDS, round_done=round_done))
    workers[0].send(MEMORY)
    name, memory = task.operator.__name__, workers[0].receive()
    operations = product_operations(task)
    return Result(name, work, seconds, differences, absent, task.row_on_chip, memory, operations)


def _turn(worker: Worker) -> float:
    time.sleep(PAUSE_SECONDS)
    worker.send(TURN_SECONDS)
    return worker.receive()


def _prepare(workers: Sequence[Worker], task: Task) -> tuple[dict[str, float], dict[str, Absent]]:
    answers = _answers(workers, task)
    ours = next(answers)
    if isinstance(ours, Absent):
        raise UnavailableError(f"{task.operator.__name__}: the benchmark's call {ours.reason}")
    differences, absent = {}, {}
    for worker, answer in zip(workers[1:], answers, strict=True):
        if isinstance(answer, Absent):
            absent[worker.contender.name] = answer
        elif worker.contender.name != COPY.name:
            differences[worker.contender.name] = difference(
                answer, ours, bool(task.workload.spread), task.workload.dtype
            )
    return differences, absent


def _answers(workers: Sequence[Worker], task: Task) -> Iterator[Any]:
    # Nothing is timed yet, so on the CPU all may compile at once. On a GPU their temporaries
    # would add up, and would disturb the peers that tune their kernels by timing them.
    groups = [workers] if task.workload.device == "cpu" else [[worker] for worker in workers]
    for group in groups:
        for worker in group:
            worker.send((worker.contender, task))
        for worker in group:
            yield worker.receive()
