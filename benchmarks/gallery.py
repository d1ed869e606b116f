"""Times the gallery: the value and all gradients through autograd, beside each PyTorch twin.

python benchmarks/gallery.py [--compile] [--plot docs/gallery.png] [NAME...]
"""

import argparse
import functools
import os
import statistics
import time

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch's best case. It reads this as it loads.

import numpy as np
import torch
from gallery_sizes import LOOPING, RANDOM, SIZES, inputs_of, operator_of, twin_of

from tvmops.bench.agreement import difference

ROUNDS, TURN = 5, 0.1
TOLERANCE = 5e-3  # As in `tvmops bench`.


def step_of(function, arrays):
    tensors = {n: torch.tensor(a, requires_grad=a.dtype.kind == "f") for n, a in arrays.items()}
    varied = [tensor for tensor in tensors.values() if tensor.requires_grad]

    @functools.cache
    def upstream(shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def step():
        returned = function(**tensors)
        values = returned if isinstance(returned, tuple) else (returned,)
        floats = [value for value in values if value.requires_grad]
        for tensor in varied:
            tensor.grad = None
        # `autograd.grad` might return a view of an upstream, and leave the work to its caller.
        torch.autograd.backward(floats, [upstream(value.shape) for value in floats])
        return *values, *(tensor.grad for tensor in varied if floats)

    return step


def jax_step_of(operator, arrays):
    import jax

    twin = twin_of(operator, jax, "jax")

    @jax.jit
    def step(given, upstream):
        value, pullback = jax.vjp(lambda own: twin(**own), given)
        return value, pullback(upstream)

    given = jax.device_put(arrays)
    upstream = twin(**given)
    return lambda: jax.block_until_ready(step(given, upstream))


def seconds(step):
    times, end = [], time.perf_counter() + TURN
    step()
    while (start := time.perf_counter()) < end or not times:
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measured(entry, compiles):
    operator = operator_of(entry)
    arrays, twin = inputs_of(operator, *SIZES[entry]), twin_of(operator, torch)
    steps = {"tvmops": step_of(operator, arrays), "eager": step_of(twin, arrays)}
    ours, theirs = ([x.detach().numpy() for x in step()] for step in steps.values())
    if entry not in RANDOM and (apart := difference(theirs, ours, False, "float32")) > TOLERANCE:
        raise SystemExit(f"{entry}: the results differ by {apart:.1e}.")
    # A twin that loops in Python would be unrolled, and take hours to compile.
    if compiles and entry not in LOOPING:
        torch.compiler.reset()
        steps["compiled"] = step_of(torch.compile(twin, dynamic=False), arrays)
    if "jax" in operator._parts:
        steps["jax"] = jax_step_of(operator, arrays)
    rounds = [{name: seconds(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}


def draw(results, path):
    from matplotlib.figure import Figure

    ratios = dict(
        sorted(((n, t["eager"] / t["tvmops"]) for n, t in results.items()), key=lambda x: x[1])
    )
    figure = Figure(figsize=(8, 1 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Speed-up over PyTorch eager: value and gradients"
    )
    bars = axes.barh(
        list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#0072b2"
    )
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.margins(x=0.1, y=0.01)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--plot")
    given, results = parser.parse_args(), {}
    np.empty(31 << 20, np.uint8)  # Freeing it makes malloc keep memory, as in a long program.
    for entry in SIZES:
        if (name := entry.partition(":")[2]) in (given.names or [name]):
            times = results[name] = measured(entry, given.compile)
            peers = (f"{t / times['tvmops']:5.2f}x {n}" for n, t in times.items() if n != "tvmops")
            print(f"{name:20} {times['tvmops'] * 1e3:7.2f} ms", *peers, flush=True)
    for peer in "eager", "compiled":
        if ratios := [t[peer] / t["tvmops"] for t in results.values() if peer in t]:
            mean = statistics.geometric_mean(ratios)
            print(f"Against {peer}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")
    if given.plot:
        draw(results, given.plot)


if __name__ == "__main__":
    main()
