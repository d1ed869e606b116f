"""Times the gallery: the value and all gradients through autograd, beside each PyTorch twin.

python benchmarks/gallery.py [--device cuda] [--compile] [--plot docs/gallery.png] [NAME...]
"""

import argparse
import os
import statistics

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch's best case. It reads this as it loads.

import torch
from gallery_sizes import LOOPING, RANDOM, SIZES, inputs_of, operator_of, twin_of
from twins import Run

from tvmops.bench.memory import settle_malloc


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


def measured(run, entry, compiles):
    operator = operator_of(entry)
    arrays, twin = inputs_of(operator, *SIZES[entry], bundle=run.bundle), twin_of(operator, torch)
    peers = {"eager": twin}
    # A twin that loops in Python would be unrolled, and take hours to compile.
    if compiles and entry not in LOOPING:
        torch.compiler.reset()
        peers["compiled"] = torch.compile(twin, dynamic=False)
    has_jax = "jax" in operator._parts and run.device == "cpu" and not run.bundle
    others = {"jax": jax_step_of(operator, arrays)} if has_jax else {}
    name = entry.partition(":")[2]
    return run.compare(name, operator, arrays, peers, agrees=entry not in RANDOM, others=others)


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
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--plot")
    given, run = Run.parsed(parser, [entry.partition(":")[2] for entry in SIZES])
    settle_malloc()
    entries = {entry.partition(":")[2]: entry for entry in SIZES}
    results = {name: measured(run, entries[name], given.compile) for name in given.names or entries}
    for peer in "eager", "compiled":
        if ratios := [t[peer] / t["tvmops"] for t in results.values() if peer in t]:
            mean = statistics.geometric_mean(ratios)
            run.say(f"Against {peer}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")
    if given.plot:
        draw(results, given.plot)
    run.end()


if __name__ == "__main__":
    main()
