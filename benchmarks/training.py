"""Times the drop-in and the fused loss through autograd, beside PyTorch, with their peak memory.

The exit status is 1 if a contender fails or disagrees with ours. A missed target is only reported.
"""

import argparse
import importlib.util
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from training_report import Result, print_report
from training_rows import OURS, PEERS, ROWS, Contender, Job

import tvmops
from tvmops.bench.agreement import difference
from tvmops.bench.card import find_card
from tvmops.bench.measure import PAUSE_SECONDS, TURN_SECONDS
from tvmops.bench.serve import Absent
from tvmops.child import Child, Ended
from tvmops.cli.output import print_json, progress
from tvmops.errors import UnavailableError
from tvmops.runtime.processor import runnable_levels
from tvmops.timing import in_turns, medians

DTYPES = {"cpu": ["float32"], "cuda": ["float32", "bfloat16"]}


class Workers:
    """A new process for each contender of a row, so that none holds an earlier row's buffers."""

    def __init__(self, result: Result, stack: ExitStack) -> None:
        self._result, job = result, result.job
        self.running: dict[str, Child] = {}
        for contender in (OURS, *job.row.peers):
            child = Child("training_worker", _environment(contender, job))
            self.running[contender.name] = stack.enter_context(closing(child))
            child.send(("prepare", contender, job))
        for name in list(self.running):
            self._receive(name)

    def ask(self, name: str, *request: object) -> Any:
        """Return a contender's answer. One that fails is recorded, leaves, and answers None."""
        time.sleep(PAUSE_SECONDS)
        self.running[name].send(request)
        return self._receive(name)

    def turn(self, name: str) -> float | None:
        return self.ask(name, "turn", TURN_SECONDS) if name in self.running else None

    def _receive(self, name: str) -> Any:
        try:
            answer = self.running[name].receive()
        except Ended as how:
            answer = Absent(f"failed: its process ended with {how}", failed=True)
        if not isinstance(answer, Absent):
            return answer
        if name == OURS.name:
            raise UnavailableError(f"{self._result.job.row.name}: {name} {answer.reason}")
        self._result.absent[name] = answer
        del self.running[name]
        return None


def _environment(contender: Contender, job: Job) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(job.threads),
        "TVMOPS_NUM_THREADS": str(job.threads),
        "THP_MEM_ALLOC_ENABLE": str(int(contender.huge_pages)),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool would still be starting during the turns.
    }


def _difference(job: Job, found: list[np.ndarray], ours: list[np.ndarray]) -> float:
    """Compare each element, or the norms of the errors where products are summed in bfloat16.

    Among millions of such sums, some cancel until little but their rounding is left.
    """
    if job.dtype == "float32" or not job.row.features:
        return difference(found, ours)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, ours, strict=True)]
    return float(np.max(errors)) if np.isfinite(errors).all() else np.inf


def measure(job: Job) -> Result:
    """Take each contender's memory and results from one step, then the median of its turns."""
    result = Result(job)
    with ExitStack() as stack:
        workers = Workers(result, stack)
        first = workers.ask(OURS.name, "first")
        ours, result.seconds[OURS.name], result.extra_bytes[OURS.name] = first
        for name in list(workers.running)[1:]:
            if first := workers.ask(name, "first"):
                found, result.seconds[name], result.extra_bytes[name] = first
                result.differences[name] = _difference(job, found, ours)
        turns = in_turns({name: name for name in workers.running}, workers.turn, job.row.rounds)
    taken = {name: [seconds for seconds in times if seconds] for name, times in turns.items()}
    result.seconds.update(medians({name: times for name, times in taken.items() if times}))
    return result


def jobs_for(args: argparse.Namespace) -> list[Job]:
    jobs, threads = [], tvmops.get_num_threads()
    for row in (row for row in ROWS if row.name in args.rows):
        row = row.on_gpu() if args.device == "cuda" else row
        row = row.tiny() if args.tiny else row
        peers = tuple(peer for peer in row.peers if peer.name in args.peers)
        row = replace(row, peers=peers, rounds=row.rounds if args.rounds is None else args.rounds)
        for dtype in args.dtype or DTYPES[args.device]:
            jobs.append(Job(row, args.device, dtype, threads, args.bundle, args.chunk_bytes))
    return jobs


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, rows, peers = parser.add_argument, [r.name for r in ROWS], [p.name for p in PEERS]
    add("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    add("--peers", nargs="*", choices=peers, default=peers, help="default: all of each row's")
    add("--device", choices=DTYPES, default="cpu")
    add("--dtype", choices=DTYPES["cuda"], action="append", help="default: float32, both on cuda")
    add("--bundle", type=Path, metavar="DIR", help="use this bundle's operators")
    add("--chunk-bytes", type=int, metavar="N", help="for our fused loss")
    add("--rounds", type=int, metavar="N", help="with 0, only the step whose memory is measured")
    add("--tiny", action="store_true", help="tiny sizes, only to see that it runs")
    add("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 0:
        parser.error(f"--rounds is {args.rounds}, but must be 0 or more")
    return args


def main() -> int:
    args = parse()
    if not importlib.util.find_spec("torch"):
        raise UnavailableError("training: it needs PyTorch 2.8 or later, but none is installed.")
    jobs, results = jobs_for(args), []
    threads, level = jobs[0].threads, runnable_levels()[0]
    gpu = find_card("training")[0].name if args.device == "cuda" else None
    with progress("Rows", len(jobs)) as advance:
        for job in jobs:
            results.append(measure(job))
            advance()
    if args.json:
        rows = [result.as_json() for result in results]
        print_json({"processor": level, "threads": threads, "gpu": gpu, "results": rows})
    else:
        print(f"Timed on {gpu or f'{level}, threads: {threads}'}\n")
        print_report(results)
    return 0 if all(result.sound for result in results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tvmops.Error as error:
        sys.exit(str(error))
