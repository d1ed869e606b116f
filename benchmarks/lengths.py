"""The time and memory of causal attention with its gradients, against the length.

python benchmarks/lengths.py [docs/lengths.png]
"""

import math
import statistics
import sys

import fusion
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from tvmops.bench.memory import extra_bytes
from tvmops.timing import in_turns, mean_seconds

HEADS, WIDTH = 2, 64
LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)


def plain(q, k, v):
    scores = q @ k.mT / math.sqrt(WIDTH)
    return scores.masked_fill(fusion.behind(torch, q, k) < 0, -math.inf).softmax(-1) @ v


FORMS = {
    "tvmops, from the formula": fusion.causal,
    "PyTorch's fused attention": lambda *arrays: fusion.fused(torch, *arrays, is_causal=True),
    "The formula in PyTorch": plain,
}


def step(name, length):
    inputs = [torch.randn(1, HEADS, length, WIDTH, requires_grad=True) for _ in "qkv"]
    upstream = torch.randn(inputs[0].shape)
    return lambda: (y := FORMS[name](*inputs), *torch.autograd.grad(y, inputs, upstream))


def measured():
    found = {name: [] for name in FORMS}
    for length in LENGTHS:
        calls = {n: step(n, length) for n in FORMS if length <= 8192 or FORMS[n] is not plain}
        times = in_turns(calls, mean_seconds, 6)
        for name in calls:
            memory = max(extra_bytes(calls[name]), 0) / 1e6
            taken = statistics.median(times[name][1:]) * 1e3
            found[name].append((length, taken, memory))
            print(f"{length:6} {name:26} {taken:8.1f} ms {memory:8.1f} MB", flush=True)
    return found


def draw(found, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(f"Causal attention with its gradients: {HEADS} heads of width {WIDTH}, float32")
    labels = "Time (ms)", "Memory beyond inputs and results (MB)"
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), labels, strict=True), 1):
        for (name, rows), colour in zip(
            found.items(), ("#0072b2", "#e69f00", "#a0a0a0"), strict=True
        ):
            shown = [row for row in rows if row[column] >= 1]
            axes.loglog(
                [r[0] for r in shown], [r[column] for r in shown], "o-", color=colour, label=name
            )
        axes.set(xlabel="Length", ylabel=label, xticks=LENGTHS)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    figures = measured()
    for given in sys.argv[1:]:
        draw(figures, given)
