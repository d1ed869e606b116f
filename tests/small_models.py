"""Small random models of transformers, and the comparison of a patched one with its original."""

import copy

import torch
import transformers
from torch.testing import assert_close

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def small(family="llama", attention=None, kind="CausalLM", **settings):
    """Return a model in training mode, with no weight left at 0 or 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family)
    sizes = {
        name: size
        for name, size in SIZES.items()
        if name in config.to_dict() | config.attribute_map
    }
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    model = auto.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.train()


def twins(*args, **settings):
    """Return a model, a patched copy of it, and the report."""
    from tvmops.transformers import patch

    original = small(*args, **settings)
    patched = copy.deepcopy(original)
    return original, patched, patch(patched)


def batch(form="plain", length=21, seed=0):
    tokens = torch.randint(
        3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed)
    )
    given = {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}
    if form == "padded":  # On either side. The last padding on the left predicts a real token.
        mask = given["attention_mask"] = torch.ones_like(tokens)
        mask[0, :4] = mask[1, -6:] = 0
        given["labels"][mask == 0] = -100
    if form == "packed":
        given["position_ids"] = (torch.arange(length) % 8).expand(2, -1)
    return given


def step(model, given):
    """Return a training call's output, and each gradient by name."""
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**given)
    output[0].backward()
    return output, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_same_step(original, patched, given, tolerance=2e-5):
    """Return the patched model's output. A gradient's error is relative to the largest of all."""
    (expected, theirs), (output, ours) = step(original, given), step(patched, given)
    assert_close(output[0], expected[0], rtol=tolerance, atol=0)
    largest = max(gradient.abs().max().item() for gradient in theirs.values())
    assert len(ours) == len(theirs)
    for (name, exact), found in zip(theirs.items(), ours.values(), strict=True):
        scale = max(exact.abs().max().item(), largest / 100)
        assert_close(found, exact, rtol=0, atol=5 * tolerance * scale, msg=lambda m, n=name: n + m)
    return output
