"""Scores English text with distilgpt2, and takes the loss and gradient from a tvmops bundle.

pip install '.[examples]'
tvmops build -o build/kernels
python examples/perplexity.py [--bundle DIR] [--text FILE]
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import tvmops

MODEL = "distilbert/distilgpt2"
IGNORE = -100
ROUNDS = 9

TEXT = """\
The town stands where the river meets the sea, and for most of its history it has lived by the \
tide. The boats go out before dawn and come back in the afternoon, when the water is deep enough \
to carry them over the sand at the mouth of the harbour. By the time they are tied up, a small \
crowd has gathered on the quay to see what has been caught.

A hundred years ago there were more than two hundred boats. Today there are eleven, and most of \
the young people work in the city, an hour away by train. The old warehouses have been turned into \
shops and apartments, and the building where the nets were made is now a public library. Visitors \
often say that nothing seems to have changed, which makes the people who live there laugh.

Last winter a storm broke through the sea wall and flooded the lower streets. No one was hurt, but \
the school was closed for a month, and several families had to leave their homes. At a meeting in \
the church hall, the council proposed a new wall, twice as high as the old one. Some residents \
were in favour of the plan. Others said that they had not spent their lives beside the sea in \
order to look at concrete, and the argument went on until well after midnight.

In the end they agreed to try something else first. The fields to the north of the town, which had \
been drained for sheep, would be allowed to flood again, so that the water would have somewhere to \
go. The work began in the spring. By the end of the summer the grass had given way to mud and \
reeds, and birds that nobody had seen for fifty years were nesting along the bank. Whether it will \
be enough, no one can say until the next great storm arrives."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bundle", type=Path, default=Path("build/kernels"), metavar="DIR")
    parser.add_argument("--text", type=Path, metavar="FILE", help="score this UTF-8 file instead")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8") if arguments.text else TEXT
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")
    cross_entropy = tvmops.load(arguments.bundle).softmax_with_cross_entropy

    torch.set_num_threads(tvmops.get_num_threads())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    if tokens.shape[1] < 2:
        parser.error("--text: the file must hold at least two tokens")
    if tokens.shape[1] > (context := model.config.n_positions):
        print(f"The text has {tokens.shape[1]} tokens. The model reads the first {context}.")
        tokens = tokens[:, :context]
    with torch.no_grad():
        logits = model(tokens).logits

    # Each position predicts the next token. Ignoring the last spares a copy of the logits.
    labels = np.append(tokens[0, 1:].numpy(), IGNORE)[None]
    scores = logits.numpy()
    logits.requires_grad_()

    def ours() -> tuple[Any, Any]:
        return cross_entropy.value_and_grad(scores, labels, ignore_index=IGNORE)

    def theirs() -> tuple[Any, Any]:
        loss = model.loss_function(logits, tokens, vocab_size=model.config.vocab_size)
        return loss.item(), torch.autograd.grad(loss, logits)[0].numpy()

    (loss, gradient), (own_loss, own_gradient) = ours(), theirs()
    our_time, own_time = median_seconds(ours, theirs)
    print(f"{MODEL}: {scores.shape[1]} tokens, {scores.shape[2]} classes\n")
    print(f"{'':16}{'perplexity':>12}{'loss':>12}{'loss and gradient':>20}")
    for name, value, seconds in (
        ("tvmops", loss, our_time),
        ("the model's own", own_loss, own_time),
    ):
        print(f"{name:16}{math.exp(value):12.4f}{value:12.6f}{seconds * 1e3:17.1f} ms")
    print(f"\nThe losses differ by {abs(float(loss) - own_loss):.1e}.")
    print(
        f"The gradients differ by at most {np.abs(gradient - own_gradient).max():.1e}, and their "
        f"largest entry is {np.abs(own_gradient).max():.1e}."
    )
    print(
        f"tvmops is {own_time / our_time:.1f} times as fast (medians of {ROUNDS} calls, "
        f"threads: {tvmops.get_num_threads()})."
    )


def median_seconds(*functions: Callable[[], object]) -> list[float]:
    """Time the functions in turn, so that a change in the machine's speed falls on all alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


if __name__ == "__main__":
    try:
        main()
    except tvmops.Error as error:
        sys.exit(str(error))
