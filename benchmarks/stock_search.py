"""Times our cross-entropy and its gradient beside the best that stock MetaSchedule finds for it.

python benchmarks/stock_search.py [--shape 512x50257]... [--budget 60]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import tvmops
from tvmops.artifacts import cache, logs, lookup
from tvmops.bench.agreement import TOLERANCE, difference
from tvmops.bench.measure import PAUSE_SECONDS, ROUNDS, TURN_SECONDS
from tvmops.bench.result import duration
from tvmops.bench.shapes import read_shape
from tvmops.bench.task import Task, TimedCall
from tvmops.cli.output import print_table
from tvmops.frontend.workload import Workload
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.library import Kernel
from tvmops.runtime.operator import Operator
from tvmops.runtime.processor import model_name, runnable_levels
from tvmops.runtime.threads import usable_cores
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant
from tvmops.timing import in_turns, median_seconds, medians
from tvmops.tune.subjects import call_of

LOSS = tvmops.softmax_with_cross_entropy
COLUMNS = ("work", "default", "tuned", "stock", "stock's trials", "stock / ours", "note")


class Untuned(Operator[...]):
    """The loss with its default kernels, whatever the logs hold."""

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        return cache.kernel(LOSS, variant)


def our_calls(task: Task) -> dict[str, TimedCall]:
    operators = {"default": Untuned(LOSS._signature)}
    it = call_of(LOSS, task.workload, task.wrt, runnable_levels()[0]).subject
    if lookup.best(it.operator, LOSS._identity, it.target, it.variant, it.extent, logs.folders()):
        operators["tuned"] = LOSS
    inputs = task.inputs()
    return {n: TimedCall(task.public_call(o, inputs, task.upstream)) for n, o in operators.items()}


def wait_until_idle() -> None:
    """Wait for this process's thread pools to stop spinning, or for a second if one never does."""
    for _ in range(round(1 / PAUSE_SECONDS)):
        used = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - used < PAUSE_SECONDS / 10:
            return


def turn(call: TimedCall) -> float:
    wait_until_idle()
    return median_seconds(call.run, TURN_SECONDS)


def compare(task: Task, stock: TimedCall, trials: str, note: str) -> list[str]:
    calls = our_calls(task) | {"stock": stock}
    if (error := difference(stock.run(), calls["default"].run())) > TOLERANCE["float32"]:
        note = f"stock is WRONG by {error:.2g}; {note}".removesuffix("; ")
    seconds = medians(in_turns(calls, turn, ROUNDS))
    times = [duration(seconds[n]) if n in seconds else "-" for n in COLUMNS[1:4]]
    ratio = seconds["stock"] / seconds.get("tuned", seconds["default"])
    return ["x".join(map(str, task.workload.shape)), *times, trials, f"{ratio:.1f}", note]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", help="rows x classes (default 512x50257)")
    parser.add_argument("--budget", type=float, default=60, help="seconds of search for each shape")
    given, cores = parser.parse_args(), usable_cores()
    try:
        shapes = [read_shape(LOSS._signature, text)[0] for text in given.shape or ["512x50257"]]
    except tvmops.Error as error:
        parser.error(str(error))
    tasks = [Task(LOSS, Workload(shape), cores) for shape in shapes]
    tvmops.set_num_threads(cores)
    os.environ["TVM_NUM_THREADS"] = str(cores)  # It would take half of them.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it.
    import stock_tuner

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        # Every search comes before any timing: they fork, and TVM's pool would hang in a child.
        results = [stock_tuner.search(task, given.budget, Path(folder)) for task in tasks]
        for task, found in zip(tasks, results, strict=True):
            trials = f"{found.trials} ({found.timed} timed)"
            note = "" if found.scheduled else "found nothing: unscheduled"
            rows.append(compare(task, found.call(), trials, note))
    print(f"{LOSS.__name__} and its gradient, float32, {given.budget:g} s of search for each shape")
    print(f"{model_name()}, {runnable_levels()[0]}, {cores} threads")
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
