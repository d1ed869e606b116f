"""A GRPO step: sample a group of answers, and take a few updates toward the better ones.

pip install '.[examples]'
python examples/training/grpo.py [--model distilbert/distilgpt2] [--steps N]
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from side_by_side import command_line, compare, load, prompt_for
from torch import Tensor

import tvmops

GROUP, NEW_TOKENS = 8, 96
TEMPERATURE, CLIP, ENTROPY_BONUS, LEARNING_RATE = 0.9, 0.2, 1e-3, 1e-6
IGNORED = -100


# These two return each label's log-probability and each row's entropy, or 0 for an ignored row.
def from_logits(hidden: Tensor, head: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_p, kept = (head(hidden) / TEMPERATURE).log_softmax(-1), labels != IGNORED
    picked = log_p.gather(-1, (labels * kept)[..., None])[..., 0]
    return picked * kept, -(log_p.exp() * log_p).sum(-1) * kept


def fused(hidden: Tensor, head: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    return tvmops.linear_log_probs(
        hidden, head.weight, labels, bias=head.bias, temperature=TEMPERATURE
    )


def rollout(name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the group's tokens, its answers' labels, and their advantages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt, end = prompt_for(tokenizer, "Tell a story about a lighthouse."), tokenizer.eos_token_id
    torch.manual_seed(0)
    tokens = load(name).generate(
        torch.tensor([prompt] * GROUP),
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=end,
    )
    answers = tokens[:, len(prompt) :]
    is_end = (answers == end).long()
    labels = answers.masked_fill(is_end.cumsum(1) - is_end > 0, IGNORED)
    rewards = torch.tensor([float(len(answer.unique())) for answer in answers])  # For variety.
    return tokens, labels, (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def update(log_probs_of: Callable[..., Any], model: Any, data: Any) -> tuple[list, list]:
    (tokens, labels, advantages), steps = data
    kept, advantages = labels != IGNORED, advantages[:, None]
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):  # The ratios must compare policies alone.
            module.p = 0.0
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    losses, seconds, old = [], [], None
    for _ in range(steps):
        start = time.perf_counter()
        hidden = model.base_model(tokens[:, :-1], use_cache=False).last_hidden_state
        head = model.get_output_embeddings()
        log_p, entropy = log_probs_of(hidden[:, -labels.shape[1] :], head, labels)
        old = log_p.detach() if old is None else old
        ratio = (log_p - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = -(gain + ENTROPY_BONUS * entropy)[kept].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


if __name__ == "__main__":
    given = command_line(__doc__, steps=4)
    print(f"{given.model}: {GROUP} answers, and {given.steps} updates on them, twice", flush=True)
    plain, patched = (functools.partial(update, function) for function in (from_logits, fused))
    compare(given.model, (rollout(given.model), given.steps), plain, patched)
