"""A real model's forward and backward pass, with and without `tvmops.transformers.patch`.

python benchmarks/patched.py [--model NAME] [--work 1024:float32 ...] [--rounds N] [--plot FILE]
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure

from tvmops.bench.memory import recorded_bytes, release_free_pages
from tvmops.cli.output import print_table
from tvmops.integrations.torch import products
from tvmops.runtime.processor import has_bfloat16
from tvmops.timing import in_turns, mean_seconds, medians

PLAIN, HUGE_PAGES, PATCHED, SAME_PRODUCTS = (
    "unpatched",
    "unpatched, THP",
    "patched",
    "patched, with PyTorch's products",
)
TARGETS = {"1024:float32": "1.15x", "4096:float32": "1.25x, in 70%"}
if has_bfloat16():  # Elsewhere PyTorch's products in that type are too slow to wait for.
    TARGETS["1024:bfloat16"] = "1x"
MOST_TOKENS_KEPT = 1024  # After a longer step, the other contenders need its freed memory.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
_own: dict[str, Any] = {}  # A contender's process keeps its model here.


def prepare(contender: str, name: str, dtype: str, length: int) -> None:
    transformers.logging.disable_progress_bar()
    if contender == SAME_PRODUCTS:  # As on a processor where they are as fast as ours.
        products.has_slow_blas = lambda: False
    model = _own["model"] = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if contender.startswith(PATCHED):
        from tvmops.transformers import patch

        patch(model)
    step(min(length, MOST_TOKENS_KEPT))


def step(length: int) -> tuple[float, int, float]:
    """Return the seconds, the whole process's peak of resident bytes, and the loss."""
    model, losses = _own["model"].train(), []
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, length))

    def run() -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        losses.append(loss.item())

    seconds, peak = mean_seconds(run), recorded_bytes("VmHWM")
    model.zero_grad()
    if length > MOST_TOKENS_KEPT:
        release_free_pages()
    return seconds, peak, losses[0]


def compare(name: str, work: str, rounds: int) -> list[list[str]]:
    length, dtype = work.split(":")
    has_products = dtype == "float32" and products.has_slow_blas()
    with contextlib.ExitStack() as stack:
        processes = {}
        for contender in PLAIN, HUGE_PAGES, PATCHED, *[SAME_PRODUCTS] * has_products:
            os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(contender == HUGE_PAGES))
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            stack.enter_context(process).submit(
                prepare, contender, name, dtype, int(length)
            ).result()
            processes[contender] = process
        peaks, losses = {}, {}

        def measure(contender: str) -> float:
            found = processes[contender].submit(step, int(length)).result()
            seconds, peaks[contender], losses[contender] = found
            return seconds

        times = medians(in_turns({each: each for each in processes}, measure, rounds))
    if not all(abs(loss - losses[PLAIN]) <= TOLERANCES[dtype] for loss in losses.values()):
        sys.exit(f"{work}: the losses do not agree: {losses}.")
    return [
        [
            work,
            contender,
            f"{seconds:.2f} s",
            f"{times[PLAIN] / seconds:.2f}x",
            f"{peaks[contender] / 1e9:.2f} GB",
            f"{peaks[contender] / peaks[PLAIN]:.0%}",
            TARGETS.get(work, "") if contender == PATCHED else "",
        ]
        for contender, seconds in times.items()
    ]


def plot(rows: list[list[str]], path: str) -> None:
    """Draw the table's rows, with a panel for each work."""
    works = list(dict.fromkeys(row[0] for row in rows))
    figure = Figure((8, 1.6 * len(works)), layout="constrained")
    for axes, work in zip(figure.subplots(len(works), squeeze=False)[:, 0], works, strict=True):
        _, names, times, _, peaks, *_ = zip(*(row for row in rows if row[0] == work), strict=True)
        seconds = [float(time.split()[0]) for time in times]
        colours = ["#0072b2" if name.startswith(PATCHED) else "#a0a0a0" for name in names]
        bars = axes.barh(names, seconds, color=colours)
        axes.bar_label(bars, list(map(", ".join, zip(times, peaks, strict=True))), padding=3)
        axes.set(xlim=(0, 1.35 * max(seconds)), xticks=[], ylim=(len(names) - 0.5, -0.5))
        axes.set_title(work.replace(":", " tokens, "), fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", nargs="+", default=list(TARGETS), metavar="TOKENS:TYPE")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    given = parser.parse_args()
    rows = [row for work in given.work for row in compare(given.model, work, given.rounds)]
    print_table(["work", "model", "a step", "speed-up", "peak memory", "share", "target"], rows)
    if given.plot:
        plot(rows, given.plot)
