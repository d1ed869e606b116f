"""The emulator reports what a GPU would get wrong, also in mutations of the kernels that ship."""

import functools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from contractions import einsum
from declaring import normal
from schedule_tools import ScheduledForCuda

import tvmops
from tvmops.check.emulator import ORDERS, Emulator
from tvmops.check.emulator.traffic import SECTOR, CountingEmulator
from tvmops.check.on_gpu import OnGpu
from tvmops.codegen import nvcc
from tvmops.runtime.cuda.gpu import Code, GpuError

FAULTS = {
    "barrier or shuffle": "if (i) barrier();",
    "misaligned": "load_aligned<4>(held, x + 1);",
    "outside": "recall<4>(held, 256 * i);",
    "race": "keep<1>(held, 4 * i); recall<1>(held, 4 * (i ^ 1));",
    "no barrier": "recall<1>(held, 0); if (i == 40) keep<1>(held, 0);",
    "before the wait": "copy_async(16 * i, x, 16); commit_copies(); wait_for_copies<1>();"
    "recall<1>(held, 16 * i);",
}
OTHERS = {
    "last writer": "x[0] = i;",
    "fresh": "recall<1>(x + i, 4 * i);",
    "short copy": "copy_async(16 * i, x, 4); commit_copies(); wait_for_copies<0>(); barrier();"
    "if (!i) recall<4>(x + 4, 16);",
    **{f"words {n} apart": f"recall<1>(held, 4 * {n} * i);" for n in (0, 1, 2, 32)},
    **{
        f"quads {n} apart": f"recall<4>(held, 16 * {n} * i); load<4>(held, x + 4 * {n} * i);"
        for n in (1, 2)
    },
}


def run(name, gpu):
    source = Path(nvcc.__file__).with_name("device.h").read_text() + "using namespace tvmops;\n"
    kernels = {f"kernel{number}": each for number, each in enumerate((FAULTS | OTHERS).items())}
    for symbol, (_, body) in kernels.items():
        start = "alignas(16) float held[4]; int i = threadIdx.x;"
        source += f'extern "C" __global__ void {symbol}(float* x) {{ {start} {body} }}\n'
    loaded = gpu.load(Code(tuple(kernels), source.encode(), b""))
    memory = np.ones(1024, np.float32)
    x = memory[-memory.ctypes.data % 256 // 4 :]
    (symbol,) = (symbol for symbol, (own, _) in kernels.items() if own == name)
    gpu.launch(loaded[symbol], 1, 64, 8192, 0, [x.ctypes.data])
    return x


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported(fault, order):
    with pytest.raises(GpuError, match=fault):
        run(fault, Emulator(order=order))


def test_threads_run_in_several_orders():
    last = [run("last writer", Emulator(order=order))[0] for order in ORDERS[:2]]
    assert last == [0, 63]


def test_fresh_shared_memory_is_poison_and_a_short_copy_ends_in_zeros():
    assert np.isnan(run("fresh", Emulator())[:64]).all()
    assert run("short copy", Emulator())[4:8].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "conflicts", "sectors"),
    [
        ("words 0 apart", 0, 0),
        ("words 1 apart", 0, 0),
        ("words 2 apart", 1, 0),
        ("words 32 apart", 31, 0),
        ("quads 1 apart", 0, 16),
        ("quads 2 apart", 4, 32),
    ],
)
def test_the_counts_of_each_of_two_warps(name, conflicts, sectors):
    run(name, gpu := CountingEmulator())
    (found,) = gpu.launches
    assert (found.conflicts, found.sectors) == (2 * conflicts, 2 * sectors)
    assert found.bytes_used == (32 * SECTOR if sectors else 0)


def halves(*shapes):
    return [normal(*shape, seed=n).astype(ml_dtypes.bfloat16) for n, shape in enumerate(shapes)]


SUBJECTS = {
    "product": (einsum("ik,kj->ij"), halves((64, 256), (256, 64))),
    "attention": (tvmops.attention, halves((1, 1, 32, 64), (1, 1, 200, 64), (1, 1, 200, 64))),
}


def mutated(subject, pattern, replacement, gpu):
    def edited(source):
        changed, count = re.subn(pattern, replacement, source)
        assert count
        return changed

    operator, arrays = SUBJECTS[subject]
    return OnGpu(ScheduledForCuda(operator, edited=edited), gpu)(*arrays).astype(float)


@functools.cache
def right(subject):
    operator, arrays = SUBJECTS[subject]
    return operator(*(array.astype(float) for array in arrays))


def cases(*quick):
    return [pytest.param(s, marks=[pytest.mark.thorough] * (s not in quick)) for s in SUBJECTS]


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_missing_barrier_is_caught(subject):
    with pytest.raises(tvmops.UnavailableError, match=r"no barrier|before the wait"):
        mutated(subject, r"(wait_for_copies<\d>\(\);)\s*tvmops::barrier\(\);", r"\1", Emulator())


@pytest.mark.parametrize("subject", cases("product"))
@pytest.mark.parametrize("instead", ["", "tvmops::wait_for_copies<3>();"])
def test_a_missing_or_short_wait_is_caught(subject, instead):
    with pytest.raises(tvmops.UnavailableError, match="before the wait"):
        mutated(subject, r"tvmops::wait_for_copies<\d>\(\);", instead, Emulator())


@pytest.mark.parametrize("subject", cases("product"))
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"load_matrices<true>", "load_matrices<false>"),
        (r"(tvmops::mma_bfloat16\()([^,]*), ([^,]*),", r"\1\3, \2,"),
    ],
)
def test_a_wrong_layout_of_fragments_is_caught(subject, pattern, replacement):
    error = np.abs(mutated(subject, pattern, replacement, Emulator()) - right(subject))
    assert error.max() > 0.2 * np.abs(right(subject)).max()


@pytest.mark.parametrize("subject", cases("product"))
def test_without_the_swizzle_results_are_right_and_banks_conflict(subject):
    found = mutated(subject, r"own \^= .*\n.*fixed \^= .*", "", gpu := CountingEmulator())
    np.testing.assert_allclose(found, right(subject), atol=0.01 * np.abs(right(subject)).max())
    assert gpu.launches[0].conflicts > gpu.launches[0].matrix_instructions
