"""Supervised fine-tuning with Trainer, on questions about Python's own reference manual.

pip install '.[examples]'
python examples/training/finetune.py [--model distilbert/distilgpt2] [--steps N]
"""

import itertools
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import transformers
from side_by_side import command_line, compare, prompt_for

LENGTH, SEQUENCES = 256, 4  # Of a step. Short answers are padded.


def conversations(tokenizer: Any) -> list[dict[str, list[int]]]:
    """Only an answer's tokens have labels."""
    rows = []
    for topic, text in sorted(topics.items()):
        prompt = prompt_for(tokenizer, f'What does the Python reference say on "{topic}"?')
        answer = tokenizer(" ".join(text.split()[:LENGTH]), add_special_tokens=False).input_ids
        answer = [*answer, tokenizer.eos_token_id][: LENGTH - len(prompt)]
        padding = LENGTH - len(prompt) - len(answer)
        rows.append(
            {
                "input_ids": prompt + answer + [tokenizer.eos_token_id] * padding,
                "attention_mask": [1] * (LENGTH - padding) + [0] * padding,
                "labels": [-100] * len(prompt) + answer + [-100] * padding,
            }
        )
    return rows


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def train(model: Any, data: Any) -> tuple[list[float], list[float]]:
    """Nothing here knows of the patch."""
    (rows, steps), clock = data, Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=SEQUENCES,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [end - start for start, end in itertools.pairwise(clock.times)]


if __name__ == "__main__":
    given = command_line(__doc__, steps=20)
    rows = conversations(transformers.AutoTokenizer.from_pretrained(given.model))
    print(f"{given.model}: {given.steps} steps of {SEQUENCES} x {LENGTH} tokens, twice", flush=True)
    compare(given.model, (rows, given.steps), train, train)
