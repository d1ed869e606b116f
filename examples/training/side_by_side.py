"""Runs one piece of training without the patch and with it, and prints the two side by side."""

import argparse
import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import tvmops.transformers

TOLERANCE = 1e-4
# It takes the model and its data, and returns each step's loss and seconds.
Train = Callable[[Any, Any], tuple[list[float], list[float]]]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def command_line(description: str, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=smol, help=f"a name or a folder (default: {smol})")
    parser.add_argument("--steps", type=int, default=steps, help=f"default: {steps}")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    try:
        transformers.AutoConfig.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model: {error}")
    return arguments


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    text = f"Question: {question}\nAnswer:"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False).input_ids


def compare(name: str, data: Any, plain: Train, patched: Train) -> None:
    runs = []
    for train, patch in (plain, False), (patched, True):
        # A new process, so that the peak memory is this run's own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(_run, name, data, train, patch).result())
    losses, seconds, peaks = zip(*runs, strict=True)
    print(f"\n{'':14}{'unpatched':>12}{'patched':>12}")
    for number, (theirs, ours) in enumerate(zip(*losses, strict=True), 1):
        print(f"{f'loss {number}':14}{theirs:12.6f}{ours:12.6f}")
    print(f"{'median step':14}{seconds[0]:10.2f} s{seconds[1]:10.2f} s", end="")
    print(f"   {seconds[0] / seconds[1]:.2f}x as fast")
    print(f"{'peak memory':14}{peaks[0]:9.2f} GB{peaks[1]:9.2f} GB   {peaks[1] / peaks[0]:.0%}")
    gap = torch.dist(*map(torch.tensor, losses), torch.inf).item()
    print(f"The losses are at most {gap:.1e} apart.")
    if not gap <= TOLERANCE:  # NaN fails too.
        sys.exit(f"They do not agree: {TOLERANCE:g} is allowed.")


def _run(name: str, data: Any, train: Train, patch: bool) -> tuple[list[float], float, float]:
    model = load(name)
    if patch:
        print(tvmops.transformers.patch(model), flush=True)
    losses, seconds = train(model, data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    return losses, statistics.median(seconds[1:]), peak  # The first step may compile.
