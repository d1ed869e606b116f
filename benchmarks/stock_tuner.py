"""Has stock MetaSchedule search a loss's declaration, for stock_search.py.

The space, its rules, the search and the cost model are TVM's own. Candidates are built and timed in
forked processes, which repeat no import, and can be stopped: some schedules would run for hours.
"""

import importlib.util
import logging
import math
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
import xgboost  # noqa: F401  (The cost model would import it within the budget.)
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvmops.bench import stock_peer
from tvmops.bench.task import Task, TimedCall
from tvmops.timing import median_seconds

# Stock measures 64 at a time, from 4 generations of 512, and ignores its model for 100 trials. That
# suits hours of search. With these, most of a minute goes to trials, and the model is used.
BATCH, GENERATIONS, POPULATION = 8, 2, 16
SKETCHES = 16
TRIAL_SECONDS = 0.03
BUILD_LIMIT = 10.0
GRACE = 2.0  # Seconds past the budget in which trials under way may end.
SLOWEST = 3  # A candidate is stopped once it is about this many times slower than the best.
FAILED = 1e10  # The time that MetaSchedule gives a failure.
ALIGNMENT = 64  # TVM's kernels demand it.
QUIET = logging.Logger("stock", logging.ERROR)


@dataclass(frozen=True)
class Found:
    plain: stock_peer.Unscheduled
    library: Path
    scheduled: bool
    trials: int
    timed: int

    def call(self) -> TimedCall:
        return load(self.library, self.plain)


def search(task: Task, budget: float, folder: Path) -> Found:
    """Return the fastest kernel found in `budget` seconds, or else the unscheduled one."""
    import_intrinsics()
    plain, cores = concrete(stock_peer.unscheduled(task)), task.threads
    folder = Path(tempfile.mkdtemp(dir=folder))
    target = tvm.target.Target(stock_peer.target() | {"num-cores": cores})
    context = ms.TuneContext(
        plain.function,
        target=target,
        space_generator="post-order-apply",
        search_strategy=ms.search_strategy.EvolutionarySearch(
            population_size=POPULATION, init_min_unmeasured=BATCH, genetic_num_iters=GENERATIONS
        ),
        num_threads=cores,
        logger=QUIET,
    )
    model = ms.cost_model.XGBModel(num_warmup_samples=BATCH, num_tuning_cores=1)  # Little data.
    database = ms.database.MemoryDatabase()
    workload = database.commit_workload(context.mod)

    def build(module: Any, library: Path) -> float:
        module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(module)
        tvm.compile(module, target).export_library(str(library))
        return 0

    def run(library: Path) -> float:
        return median_seconds(load(library, plain).run, TRIAL_SECONDS)

    build(context.mod, fallback := folder / "unscheduled.so")
    (baseline,) = forked([partial(run, fallback)], 0)
    times: dict[Path, float] = {}
    spaces, start = sketches(context), time.monotonic()
    deadline = start + budget

    def within(limit: float) -> float:
        return min(limit, max(deadline + GRACE - time.monotonic(), TRIAL_SECONDS))

    context.pre_tuning(2**30, BATCH, spaces, database, model)
    while time.monotonic() < deadline and (candidates := context.generate_measure_candidates()):
        libraries = [folder / f"{len(times) + n}.so" for n in range(len(candidates))]
        builds = [partial(build, c.sch.mod, p) for c, p in zip(candidates, libraries, strict=True)]
        results = []
        for first in range(0, len(builds), cores):
            if time.monotonic() > deadline:
                break
            built = forked(builds[first : first + cores], within(BUILD_LIMIT))
            for library, status in zip(libraries[first:], built, strict=False):
                # A trial makes two calls. Until one has been timed, a slow one is better than none.
                best = min(times.values(), default=FAILED)
                limit = within(1 + 2 * SLOWEST * (baseline if best == FAILED else best))
                ran = FAILED if status == FAILED else forked([partial(run, library)], limit)[0]
                times[library] = ran
                results.append(ms.runner.RunnerResult([ran], None))
        if time.monotonic() > deadline:
            break
        for candidate, result in zip(candidates, results, strict=True):
            trace, seconds = candidate.sch.trace, result.run_secs
            database.commit_tuning_record(
                ms.database.TuningRecord(trace, workload, seconds, target, candidate.args_info)
            )
        model.update(context, candidates, results)
        context.notify_runner_results(candidates, results)
    timed = sum(seconds < FAILED for seconds in times.values())
    print(f"Stock made {len(times)} trials in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    winner = min(times, key=times.__getitem__, default=fallback)
    scheduled = times.get(winner, FAILED) < baseline
    return Found(plain, winner if scheduled else fallback, scheduled, len(times), timed)


def import_intrinsics() -> None:
    """Import this processor's tensor intrinsics only. Those of every device take far longer."""
    spec = importlib.util.find_spec("tvm.s_tir.tensor_intrin")
    assert spec
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    importlib.import_module(f"{spec.name}.{'x86' if 'mcpu' in stock_peer.target() else 'arm_cpu'}")


def sketches(context: Any) -> list[Any]:
    """Draw from the outlines of schedules that stock's rules make, which are too many to list.

    The rules offer three for each of ten reductions, and stock would spend its budget on the list.
    """
    drawn = []
    for share in np.linspace(0, 1, SKETCHES):
        rules = [OneOf(rule, share) for rule in context.space_generator.sch_rules]
        space = ms.space_generator.PostOrderApply(sch_rules=rules)
        drawing = ms.TuneContext(
            context.mod, target=context.target, space_generator=space, logger=QUIET
        )
        drawn += drawing.generate_design_space()
    return drawn


@derived_object
class OneOf(ms.schedule_rule.PyScheduleRule):
    """Keeps one of a rule's offers: for a `share` of blocks any, and else the last and plainest."""

    def __init__(self, rule: Any, share: float) -> None:
        self.rule, self.share = rule, share

    def _initialize_with_tune_context(self, context: Any) -> None:
        """The rule already knows the target."""

    def apply(self, schedule: Any, block: Any) -> list[Any]:
        offers = self.rule.apply(schedule, block)
        return [random.choice(offers) if random.random() < self.share else offers[-1]]


def concrete(plain: stock_peer.Unscheduled) -> stock_peer.Unscheduled:
    """Return the function with its sizes and options as constants."""
    function, known, arrays = plain.function, {}, []
    for parameter, value in zip(function.params, plain.arguments, strict=False):
        if isinstance(value, np.ndarray):
            sizes = [tvm.tirx.const(size, "int64") for size in value.shape]
            known[parameter] = tvm.tirx.decl_buffer(sizes, value.dtype.name)
            arrays.append(empty(value.shape, value.dtype))
            arrays[-1][...] = value
        else:
            known[parameter] = tvm.tirx.const(value, parameter.ty.dtype)
    function = tvm_ffi.structural_map(function.specialize(known), (tvm.tirx.For, without_zero_sum))
    return stock_peer.Unscheduled(function, arrays, plain.shapes)


def without_zero_sum(loop: Any) -> Any:
    """Make a constant of a sum of zeros, as with no label smoothing. Stock's rules raise on one."""
    block = getattr(loop.body, "block", None)
    if block is None or block.init is None or block.reads or block.body.indices:
        return loop
    constant = tvm.s_tir.SBlock([], [], block.writes, block.name_hint, block.init)
    return tvm.s_tir.SBlockRealize([], True, constant)


def load(library: Path, plain: stock_peer.Unscheduled) -> TimedCall:
    kernel = tvm.runtime.load_module(str(library))["main"]
    inputs = [tvm.runtime.from_dlpack(array) for array in plain.arguments]

    def run() -> tuple[np.ndarray, ...]:
        results = [empty(shape, np.dtype("float32")) for shape in plain.shapes]
        kernel(*inputs, *results)
        return tuple(results)

    return TimedCall(run)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate from NumPy, which asks for huge pages. TVM's own allocator does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def forked(jobs: Sequence[Callable[[], float]], limit: float) -> list[float]:
    """Run jobs at once. One that fails, or outlasts a limit other than 0, gives FAILED."""
    context = multiprocessing.get_context("fork")
    answers = context.RawArray("d", [FAILED] * len(jobs))

    def work(index: int) -> None:
        signal.setitimer(signal.ITIMER_REAL, limit)  # The signal ends the process.
        answers[index] = jobs[index]()

    children = [context.Process(target=work, args=(i,), daemon=True) for i in range(len(jobs))]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return list(answers)
