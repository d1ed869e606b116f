"""Any setting of the knobs gives right results, at any number of rows."""

import random
from pathlib import Path

import numpy as np
import pytest
from contractions import einsum

import tvmops
from tvmops.check.agreement import Expected
from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.samples import make_inputs
from tvmops.codegen import nvcc
from tvmops.codegen.compilers import Compilers
from tvmops.frontend import sources
from tvmops.frontend.workload import Workload
from tvmops.runtime.processor import runnable_levels
from tvmops.schedules import knobs
from tvmops.tune.loaded import Loaded
from tvmops.tune.search import Search, predicted
from tvmops.tune.subjects import call_of
from tvmops.tune.trials import Compiled

LOSS = tvmops.softmax_with_cross_entropy
RMS_NORM = f"{Path(__file__).parents[2]}/examples/rms_norm.py:rms_norm"
CALLS = {
    "narrow": (LOSS, Workload((70, 45)), ("logits",)),
    "wide": (LOSS, Workload((9, 9001), dtype="bfloat16"), ("logits",)),
    "strided": (tvmops.softmax, Workload((2, 19, 150), options={"axis": 1}), ("x",)),
    "flat": (tvmops.prelu, Workload((70001,), others={"alpha": ()}), ("x", "alpha")),
    "columns": (sources.find(RMS_NORM), Workload((70, 131)), ("x", "gain")),
    "product": (einsum("ik,kj->ij"), Workload((70, 400), others={"j": (131,)}), ("y",)),
}


@pytest.fixture(scope="module")
def compilers():
    with Compilers(1) as started:
        yield started


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("target", [runnable_levels()[0], "cuda:sm_90"])
def test_sampled_candidates_agree_with_the_default(name, target, compilers):
    gpu = Emulator() if target.startswith("cuda") else None
    if gpu and not nvcc.find():
        target = gpu.target
    operator, work, wrt = CALLS[name]
    call, pick = call_of(operator, work, wrt, target), random.Random(name).choice
    space = call.space()
    assert space
    jobs = [
        call.job((("rule", rule), *((f"{rule}.{k}", pick(values)) for k, values in own.items())))
        for rule, own in space.items()
    ]
    for job, module in compilers.modules(jobs, float("inf")):
        candidate = Loaded(operator._signature, Compiled(job.symbol, job.served, module), gpu)
        candidate = OnGpu(candidate, gpu) if gpu else candidate
        for rows in (work.shape[0], 2, 0):
            shape, rng = (rows, *work.shape[1:]), np.random.default_rng(0)
            inputs = make_inputs(operator, rng, shape, work.dtype, {}, work.options, work.others)
            inputs |= work.options
            value = operator(**inputs)
            inputs |= {
                "wrt": wrt,
                "upstream": np.asarray(rng.normal(size=value.shape), value.dtype),
            }
            (value, exact), (found, gradients) = (
                o.value_and_grad(**inputs) for o in (operator, candidate)
            )
            for a, b in zip((value, *exact), (found, *gradients), strict=True):
                assert not Expected(str(job.variant.tuning), np.asarray(a)).mismatch(np.asarray(b))


def test_cuda_s_tiles_have_knobs():
    others = {"groups": (2,), "keys": (64,), "value_width": (8,)}
    heads = Workload((1, 2, 64, 8), dtype="bfloat16", others=others)
    assert "stages" in call_of(*CALLS["product"], "cuda:sm_90").space()["product"]
    assert "warps" in call_of(tvmops.attention, heads, ("q",), "cuda:sm_90").space()["chain"]


def test_the_search_finds_the_best_early_and_repeats_nothing():
    space = {rule: knobs.CPU[rule] for rule in ("huge_rows", "wide_rows")}
    good = {("wide_rows.unroll", 2), ("wide_rows.fetch_inputs", 0), ("wide_rows.save", 1)}
    speedups = {(("rule", "huge_rows"),): 1.0}
    random.seed(0)
    search = Search(space, 8, speedups)
    for _ in range(8):
        for settings in search.propose():
            assert settings not in speedups and not knobs.problem(knobs.CPU, dict(settings))
            speedups[settings] = 1.2 ** len(good & set(settings))
    assert len(speedups) == 65
    # Of the 440 settings, 10 have all three. Chance would find one or two.
    assert sum(good <= set(settings) for settings in speedups) >= 5
    assert predicted(speedups, [tuple(good)]) > predicted(speedups, [()])


def test_the_search_ends_with_its_space():
    speedups = {}
    search = Search({"narrow_rows": knobs.CPU["narrow_rows"]}, 8, speedups)
    while batch := search.propose():
        speedups |= dict.fromkeys(batch, 1.0)
    assert len(speedups) == 1 + 3 * 2 * 2
