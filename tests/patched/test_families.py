"""A patched model has its original's loss and gradients, whatever its family."""

import pytest
import torch
from small_models import assert_same_step, batch, twins

from tvmops.integrations.transformers.rehearsal import kernels_in

HEAD, ATTENTION, ROPE, NORM, GATE = "head and loss", "attention", "RoPE", "norm", "activation"
ALL = {HEAD, ATTENTION, ROPE, NORM, GATE}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_chunk_size": 8, "mamba_d_state": 8, "attn_layer_indices": [1]}
# For each: what is particular to it, its family and settings, and the parts that are replaced.
FAMILIES = {
    "the usual": ("llama", {}, ALL),
    "eager attention": ("llama", {"attention": "eager"}, ALL),
    "a sliding window": ("mistral", {"sliding_window": 5}, ALL),
    "tied weights": ("qwen2", {"tie_word_embeddings": True}, ALL),
    "norms of heads": ("qwen3", {"rms_norm_eps": 1e-2}, ALL),
    "soft caps": ("gemma2", {"sliding_window": 6, **CAPS}, ALL),
    "a gain of 1 + weight": ("gemma3_text", {"sliding_window": 6}, ALL),
    "packed projections and partial RoPE": ("phi3", {"partial_rotary_factor": 0.5}, ALL),
    "divided logits": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.3}, ALL),
    "experts": ("mixtral", {"output_router_logits": True}, ALL),
    "scaled logits and interleaved RoPE": ("cohere", {}, ALL - {NORM}),
    "a head with a bias": ("phi", {}, ALL - {NORM}),
    "dropout": ("gpt2", {}, {HEAD, GATE}),
    "attention of its own": ("bloom", {}, {HEAD, GATE}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "sliding_window": 5}, {HEAD, ROPE, NORM}),
    "rearranged tables": ("glm4", {}, ALL),
    "use_cache among its other keywords": ("granitemoe", {}, ALL),
    "a loss on the logits' size": ("bamba", {"z_loss_coefficient": 0.1, **MAMBA}, ALL - {HEAD}),
}


@pytest.mark.parametrize(("family", "settings", "parts"), FAMILIES.values(), ids=FAMILIES)
def test_the_loss_and_every_gradient(family, settings, parts):
    original, patched, report = twins(family, **settings)
    assert set(report.replaced) == parts
    for form in "plain", "padded", "packed":
        output = assert_same_step(original, patched, batch(form))
        assert (output.logits is None) == (HEAD in parts)
        assert kernels_in(output.loss) >= sum(map(len, report.replaced.values()))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"kind": "MaskedLM"}),
        ("t5", {"kind": "Seq2SeqLM", "decoder_start_token_id": 0, "d_ff": 48}),
    ],
)
def test_a_model_that_computes_its_own_loss(family, settings):
    original, patched, _ = twins(family, **settings)
    given = batch("padded")
    del given["use_cache"]
    assert assert_same_step(original, patched, given).logits is None


def test_a_rotation_in_complex_numbers_is_reported():
    original, patched, report = twins("llama4_text", intermediate_size_mlp=48, num_local_experts=2)
    assert list(report.left[ROPE]) == ["it does not rotate by a function of cos and sin"]
    assert_same_step(original, patched, batch())


@pytest.mark.parametrize(("family", "left"), [("apertus", GATE), ("olmo", NORM)])
def test_a_part_of_another_formula_is_reported_as_its_own_kind(family, left):
    assert set(twins(family)[2].left) == {left, "linear layer"}


def test_a_model_with_no_head_over_a_vocabulary():
    original, patched, report = twins(kind="SequenceClassification")
    assert set(report.replaced) == ALL - {HEAD}
    assert "no head" in str(report)
    output = assert_same_step(original, patched, batch() | {"labels": torch.tensor([1, 0])})
    assert output.logits.shape == (2, 2)


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8)])
def test_linear_layers_where_our_products_are_faster(monkeypatch, family, layers):
    from tvmops.integrations.transformers import linear

    monkeypatch.setattr(linear, "FEWEST_FEATURES", 8)
    monkeypatch.setattr(linear, "has_slow_blas", lambda: True)
    original, patched, report = twins(family)
    assert len(report.replaced["linear layer"]) == layers
    assert kernels_in(assert_same_step(original, patched, batch()).loss) > layers

    monkeypatch.setattr(linear, "has_slow_blas", lambda: False)
    assert "linear layer" in twins(family)[2].left
