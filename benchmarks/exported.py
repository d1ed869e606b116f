"""Times an export beside a bundle of the same operators, in float32.

Large calls go through tvm-ffi and `tvmops.load`, into arrays that exist. The small one is from C.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

import tvmops
from tvmops.codegen import export, toolchain
from tvmops.runtime.arrays import HOST, address
from tvmops.runtime.dlpack import tensor_in
from tvmops.runtime.library import argument_packer
from tvmops.runtime.plan import scalars_of
from tvmops.runtime.tuning import Extent
from tvmops.timing import in_turns, mean_seconds

HERE, LOSS = Path(__file__).resolve().parent, "softmax_with_cross_entropy"
DECLARED = [f"{HERE.parent}/examples/{name}.py:{name}" for name in ("rms_norm", "linear_gelu")]
ROUNDS, SMALL_CALLS = 101, 2000
MOST_RATIO, MOST_MICROSECONDS = 1.03, 2.0


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def paired(ours: Any, theirs: Any, measure: Callable[[Any], float]) -> np.ndarray:
    """Return a row of times for each side."""
    times = in_turns({"ours": ours, "theirs": theirs}, measure, ROUNDS, alternate=True)
    return np.array(list(times.values()))


def large(bundle: Any, library: Any) -> None:
    logits, labels = normal(512, 50257), np.arange(512)
    x, gain, weight, bias = normal(4096, 2048), normal(2048), normal(2048, 2048) / 45, normal(2048)
    loss, d_logits, y = np.zeros((), np.float32), np.zeros_like(logits), np.zeros_like(x)
    given, op = (logits, labels, None, None, 0, -100, "mean", -1, 0, None), getattr(bundle, LOSS)
    cases = {
        "The loss, 512x50257": (
            partial(library[LOSS], *given, loss),
            partial(op, logits, labels, out=loss),
            loss,
        ),
        "Its gradient": (
            partial(library[f"{LOSS}_grad"], *given, None, d_logits, None),
            partial(op.value_and_grad, logits, labels, out=d_logits),
            d_logits,
        ),
        "RMS norm, 4096x2048": (
            partial(library["rms_norm"], x, gain, 1e-6, y),
            partial(bundle.rms_norm, x, gain, out=y),
            y,
        ),
        "A linear layer with GELU, 4096x2048x2048": (
            partial(library["linear_gelu"], x, weight, bias, y),
            partial(bundle.linear_gelu, x, weight, bias, out=y),
            y,
        ),
    }
    for name, (ours, theirs, result) in cases.items():
        theirs()
        expected, result[...] = result.copy(), np.nan
        ours()
        np.testing.assert_array_equal(result, expected)
        mine, others = paired(ours, theirs, mean_seconds)
        ratio, own = np.median(mine / others), np.median(mine)
        verdict = "met" if ratio <= MOST_RATIO else "missed"
        print(f"{name}: {own * 1e3:.2f} ms, {ratio:.3f} of the bundle's time ({verdict})")


def small(bundle: Any, timers: Any) -> None:
    op, x, y = getattr(bundle, LOSS), normal(128, 10), np.arange(128) % 10
    loss, d_x = np.zeros((), np.float32), np.zeros_like(x)
    for name, out in ("value", loss), ("gradient", d_x):
        bare = bare_kernel(op, x, y, out)
        capsules = [array.__dlpack__() for array in (x, y, out)]
        tensors = [ctypes.byref(tensor_in(capsule)[0]) for capsule in capsules]
        entry, kernel = timers[name], timers["kernel"]
        entry.restype = kernel.restype = ctypes.c_double
        sides = partial(entry, SMALL_CALLS, *tensors), partial(kernel, SMALL_CALLS, *bare)
        mine, others = paired(*sides, lambda timer: timer())
        assert min(*mine, *others) > 0, "a call failed"
        more, own = np.median(mine - others) * 1e6, np.median(mine) * 1e6
        verdict = "met" if more < MOST_MICROSECONDS else "missed"
        print(f"The {name} from C, 128x10: {own:.2f} us, {more:.2f} over its kernel ({verdict})")


def bare_kernel(op: Any, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> list[Any]:
    """Return what runs the bundle's kernel into `out`."""
    plan = op._plan(HOST, (x, y, None, None), (0,) * bool(out.ndim), {})
    variant = replace(plan.variant, tuning=None)
    kernel, ones = op._kernel(variant, Extent(*x.shape), None), HOST.repeated(1, x.dtype)
    scalars = scalars_of(op._signature, plan.sizes, plan.options)
    for each in (each for each in plan.inputs if each.strides):
        scalars |= each.strides.when_dense()
    arrays = {
        "logits": x,
        "labels": y,
        "@upstream": ones,
        "@d_logits" if out.ndim else "@total": out,
    }
    words = plan.blank | {name: address(array) for name, array in arrays.items()}
    return [kernel._run, kernel._entry, argument_packer(plan.variant, scalars)(words)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), (LOSS, *DECLARED, "--target", "native", "--dtype", "float32")
        for command, output in ("build", "bundle"), ("export", "ops.so"):
            line = [sys.executable, "-m", "tvmops", command, *words, "-o", folder / output]
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        files, timers = [HERE / "exported.c", folder / "ops.so"], folder / "timers.so"
        toolchain.link("timers", files, timers, f"-I{folder}", f"-I{export.include_folder()}")
        bundle = tvmops.load(folder / "bundle")
        large(bundle, tvm_ffi.load_module(str(folder / "ops.so")))
        small(bundle, ctypes.CDLL(str(timers)))


if __name__ == "__main__":
    main()
