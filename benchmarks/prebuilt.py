"""Compiles what the GPU kit times beside the built-ins, and tunes with that on a host without TVM.

python benchmarks/prebuilt.py build DIR [--chip sm_90]    # A bundle, and tuning candidates.
python benchmarks/prebuilt.py tune DIR LOGS               # Writes ordinary tuning logs.
"""

import argparse
import contextlib
import pickle
import sys
import time
from dataclasses import replace
from pathlib import Path

from gallery_sizes import SIZES, operator_of, without_tvm
from tile_work import WORK

from tvmops.artifacts import bundles
from tvmops.bench.gradients import wanted_gradients
from tvmops.codegen import toolchain
from tvmops.codegen.compilers import Compilers
from tvmops.errors import Error
from tvmops.frontend import bundling
from tvmops.runtime.variant import plain_variant
from tvmops.schedules.knobs import RULE
from tvmops.tune.job import Tuner
from tvmops.tune.runners import ThisMachine
from tvmops.tune.subjects import call_of
from tvmops.tune.trials import Compiled, Work

SECONDS_EACH = 45


def bundle_jobs(entries, gallery, target):
    """Each call has one kernel, with all the gradients that autograd asks for."""
    calls = [
        (entry.operator, entry.work.dtype, entry.work.options, entry.work.gradient)
        for entry in entries
    ]
    calls += [(operator_of(entry), "float32", {}, True) for entry in gallery]
    jobs = []
    for operator, dtype, options, gradient in calls:
        plain = plain_variant(operator._signature, dtype, {}, options)
        planned = [
            job
            for job in bundling.plan([operator], [target], [dtype])
            if replace(job.variant, gradients=()) == plain
        ]
        jobs += [planned[0], max(planned, key=lambda job: len(job.variant.gradients) * gradient)]
    return list(dict.fromkeys(jobs))


def build_candidates(name, entry, target, folder, compilers):
    wrt = wanted_gradients(entry.operator, entry.work)
    call = call_of(entry.operator, entry.work, wrt, target)
    settings = (
        tuple(sorted([(RULE, entry.rule), *((f"{entry.rule}.{k}", v) for k, v in own.items())]))
        for own in entry.candidates
    )
    jobs, built = [call.job(None), *map(call.job, settings)], {}
    for job, module in compilers.modules(jobs, time.monotonic() + 3600):
        if isinstance(module, Error):
            raise module
        built[job] = Compiled(job.symbol, job.served, module)
    # The declaration and the inputs are made again on the host.
    small = replace(call, operator=None, sample={})
    (folder / f"{name}.pickle").write_bytes(pickle.dumps((small, [built[job] for job in jobs])))


def tune(name, entry, folder, logs, runner):
    call, (default, *candidates) = pickle.loads((folder / f"{name}.pickle").read_bytes())
    if call.subject.target != runner.host.target:
        sys.exit(f"The candidates are for {call.subject.target}. Pack with KIT_CHIP for this GPU.")
    work = Work(
        entry.operator._signature, entry.inputs(), call.shapes, call.request.options, default
    )
    with Compilers() as compilers:
        tuner = Tuner(call, runner, compilers, logs, lambda progress: None)
        done = tuner.run_prebuilt(work, candidates, time.monotonic() + SECONDS_EACH)
    for record in (*done.trials, *filter(None, [done.result])):
        values = " ".join(
            f"{knob.partition('.')[2]}={value}" for knob, value in record.settings if knob != RULE
        )
        verdict = ("wins" if record.won else "no sure gain") if record.final else record.problem
        print(f"{name:12} {values:50} {record.speedup:5.2f}x the default {verdict}", flush=True)
    return all(record.status in ("ok", "not built") for record in done.trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("build", "tune"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("logs", type=Path, nargs="?", default=Path("tuning_logs"))
    parser.add_argument("--chip", default="sm_90", help="the one that the candidates are for")
    given = parser.parse_args()
    tuned = {name: entry for name, entry in WORK.items() if entry.candidates}
    if given.action == "tune":
        without_tvm()
        with contextlib.closing(ThisMachine("cuda")) as runner:
            sound = [tune(*each, given.folder, given.logs, runner) for each in tuned.items()]
        sys.exit(not all(sound))
    (target,) = bundling.levels_of(f"cuda:{given.chip}")
    toolchain.import_tvm(without_torch=True)
    bundles.build(bundle_jobs(WORK.values(), SIZES, target), given.folder / "bundle")
    with Compilers() as compilers:
        for name, entry in tuned.items():
            build_candidates(name, entry, target, given.folder, compilers)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
