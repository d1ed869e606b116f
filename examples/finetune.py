"""Fine-tunes distilgpt2 with PyTorch's loss, tvmops' drop-in and its fused loss, and compares them.

pip install '.[examples,plot]'
python examples/finetune.py [--steps N] [--text FILE] [--plot FILE]
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import tvmops
import tvmops.torch

MODEL = "distilbert/distilgpt2"
DOCS = Path(__file__).resolve().parent.parent / "docs"
SEED = 0
SEQUENCES = 4  # In each step.
LEARNING_RATE = 1e-4
TOLERANCE = 5e-3  # The losses differ only in rounding, which the optimizer's steps amplify.


# `hidden` is (tokens, features), `head` is the model's last layer, and `labels` is (tokens,).
def pytorch_loss(hidden: Tensor, head: torch.nn.Linear, labels: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden), labels)


def drop_in_loss(hidden: Tensor, head: torch.nn.Linear, labels: Tensor) -> Tensor:
    return tvmops.torch.cross_entropy(head(hidden), labels)


def fused_loss(hidden: Tensor, head: torch.nn.Linear, labels: Tensor) -> Tensor:
    # The head's weight is also the embedding's. Autograd adds up the two gradients.
    return tvmops.linear_cross_entropy(hidden, head.weight, labels, reduction="mean")


LOSSES = {"PyTorch": pytorch_loss, "drop-in": drop_in_loss, "fused": fused_loss}


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def train(loss_function: Callable[..., Tensor], batches: Tensor) -> Run:
    """Take a step for each batch of token sequences."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    torch.manual_seed(SEED)  # Every run drops out the same units.
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        inputs, labels = batch[:, :-1], batch[:, 1:]
        hidden = model.transformer(inputs, use_cache=False).last_hidden_state
        loss = loss_function(hidden.flatten(0, 1), model.lm_head, labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    return Run(losses, statistics.median(times[1:]), peak)  # The first step may compile.


def train_alone(loss_function: Callable[..., Tensor], batches: Tensor) -> Run:
    """Train in a new process, so that the peak memory is this run's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, loss_function, batches).result()


def draw_batches(text: str, steps: int, length: int) -> Tensor:
    """Return random stretches of the text, each with one more token to be its last label."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if not 1 <= length <= tokenizer.model_max_length:
        sys.exit(f"--length is {length}, but must be from 1 to {tokenizer.model_max_length}.")
    if len(tokens) <= length:
        sys.exit(f"The text has {len(tokens)} tokens, but needs more than --length, {length}.")
    stretches = tokens.unfold(0, length + 1, 1)
    generator = torch.Generator().manual_seed(SEED)
    return stretches[torch.randint(len(stretches), (steps, SEQUENCES), generator=generator)]


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(title=f"Fine-tuning {MODEL}", xlabel="step", ylabel="loss")
    # The curves coincide, so each is drawn thinner than the one under it.
    for (name, run), width in zip(runs.items(), (9, 4.5, 1.5), strict=True):
        axes.plot(range(1, len(run.losses) + 1), run.losses, label=name, linewidth=width)
    axes.locator_params("x", integer=True)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--steps", type=int, default=8, help="default: 8")
    add("--length", type=int, default=256, help=f"of each of {SEQUENCES} sequences (default: 256)")
    add("--text", type=Path, metavar="FILE", help="a UTF-8 file (default: this project's docs)")
    add("--plot", type=Path, default=Path("build/finetune.png"), metavar="FILE")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    files = [arguments.text] if arguments.text else sorted(DOCS.glob("*.md"))
    try:
        text = "\n".join(file.read_text(encoding="utf-8") for file in files)
        arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    batches = draw_batches(text, arguments.steps, arguments.length)

    print(
        f"{MODEL}: {arguments.steps} steps of {SEQUENCES * arguments.length} tokens, "
        f"threads: {torch.get_num_threads()}\n\n"
        f"{'':8}{'first loss':>12}{'last loss':>12}{'median step':>14}{'peak memory':>14}",
        flush=True,
    )
    runs = {}
    for name, loss_function in LOSSES.items():
        run = runs[name] = train_alone(loss_function, batches)
        print(
            f"{name:8}{run.losses[0]:12.5f}{run.losses[-1]:12.5f}{run.step_seconds:12.2f} s"
            f"{run.peak_bytes / 1e6:11.0f} MB",
            flush=True,
        )
    plot(runs, arguments.plot)
    curves = torch.tensor([run.losses for run in runs.values()])
    gap = (curves.amax(0) - curves.amin(0)).max().item()
    print(f"\nThe curves are at most {gap:.1e} apart. They are plotted in {arguments.plot}.")
    if not gap <= TOLERANCE:  # NaN fails too.
        sys.exit(f"They do not agree: {TOLERANCE:g} is allowed.")


if __name__ == "__main__":
    try:
        main()
    except tvmops.Error as error:
        sys.exit(str(error))
