"""Compares the tuner's search with random sampling, at equal numbers of trials.

python benchmarks/search.py

It times every setting of a part of the product's space, twice. Each strategy is then replayed many
times on the first times, and the setting that it ends with is scored by the second.
"""

import random
import statistics
from functools import partial

from products import matrices, product

from tvmops.check.samples import inputs_for
from tvmops.codegen.compilers import Compilers
from tvmops.runtime.processor import runnable_levels
from tvmops.runtime.threads import usable_cores
from tvmops.schedules import knobs
from tvmops.timing import in_turns, mean_seconds
from tvmops.tune.job import BATCH
from tvmops.tune.loaded import Loaded
from tvmops.tune.search import Search, every_setting
from tvmops.tune.subjects import call_of
from tvmops.tune.trials import Compiled

WORK = matrices(24, 1536, 1536, None)  # On square products, all settings are within the noise.
SPACE = {"product": {**knobs.CPU["product"], "rows": (128, 1024), "results": (2**20,)}}
PAIRS, REPLAYS, TRIALS = 101, 200, (16, 24, 48)


def speedups():
    """Return two tables of each setting's speed-up over the default."""
    call = call_of(product, WORK, (), runnable_levels()[0])
    jobs = {call.job(settings): settings for settings in every_setting(SPACE)}
    with Compilers(usable_cores()) as compilers:
        modules = list(compilers.modules(list(jobs), float("inf")))
    inputs, tables = inputs_for(product, WORK), ({}, {})
    for table in tables:
        for job, module in modules:
            candidate = Loaded(product._signature, Compiled(job.symbol, job.served, module), None)
            calls = {operator: partial(operator, **inputs) for operator in (product, candidate)}
            default, own = in_turns(calls, mean_seconds, PAIRS).values()
            table[jobs[job]] = statistics.median(a / b for a, b in zip(default, own, strict=True))
    return tables


def searched(table, trials):
    known = {(("rule", "product"),): 1.0}
    search = Search(SPACE, BATCH, known)
    for _ in range(trials // BATCH):
        known |= {settings: table[settings] for settings in search.propose()}
    return [settings for settings in known if settings in table]


def sampled(table, trials):
    return random.sample(list(table), trials)


if __name__ == "__main__":
    first, second = speedups()
    random.seed(0)
    low, *_, high = statistics.quantiles(second.values(), n=10)
    print(f"{len(second)} settings. Four fifths are {low:.3f}x to {high:.3f}x the default.")
    for trials in TRIALS:
        for strategy in searched, sampled:
            tried = [strategy(first, trials) for _ in range(REPLAYS)]
            best = statistics.mean(second[max(each, key=first.get)] for each in tried)
            usual = statistics.mean(second[settings] for each in tried for settings in each)
            print(f"{trials} trials, {strategy.__name__}: picks {best:.3f}x, tries {usual:.3f}x")
    for settings in sorted(first, key=lambda s: -first[s] - second[s])[:5]:
        print(f"{first[settings]:.3f}x and {second[settings]:.3f}x: {dict(settings)}")
