"""What `patch` changes, what it leaves, and what it reports."""

import copy
import io
import weakref

import pytest
import torch
import transformers
from small_models import assert_same_step, batch, small, step, twins
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

import tvmops
from tvmops.integrations.transformers.rehearsal import kernels_in
from tvmops.transformers import patch


def test_the_report():
    lines = str(twins("gpt2")[2]).splitlines()
    assert lines[:3] == [
        "GPT2LMHeadModel: patched, for training on the CPU.",
        "  replaced  head and loss",
        "  replaced  activation (2)",
    ]
    assert lines[3].startswith("  left      attention (2): it has dropout")


def test_only_that_instance_changes_and_none_of_its_state():
    model = small()
    other = type(model)(model.config)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model.eval()
    assert patch(model)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert model.config is other.config and model.config._attn_implementation == "sdpa"
    assert kernels_in(other.train()(**batch()).loss) == 0
    assert kernels_in(model.train()(**batch()).loss) == 14


def test_patching_twice_changes_nothing():
    _, model, report = twins()
    classes, (output, gradients) = list(map(type, model.modules())), step(model, batch())
    assert patch(model) == report
    assert list(map(type, model.modules())) == classes
    again, same = step(model, batch())
    assert_close((again.loss, same), (output.loss, gradients), rtol=0, atol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_evaluation_and_generation_keep_their_bits(attention):
    original, patched, _ = twins(attention=attention)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    for training in True, False:
        found = [
            model.train(training).generate(batch()["input_ids"], **options).logits
            for model in (original, patched)
        ]
        assert_close(*found, rtol=0, atol=0)
    given = batch("padded")
    assert_close(dict(patched(**given)), dict(original(**given)), rtol=0, atol=0)


def test_a_training_call_without_labels_has_logits():
    original, patched, _ = twins()
    with pytest.raises(tvmops.InvalidArgumentError, match=r"labels\[0\] is 1000"):
        patched(**batch() | {"labels": torch.full((2, 21), 1000)})
    given = batch() | {"labels": None}
    assert_close(patched(**given).logits, original(**given).logits, rtol=0, atol=2e-5)
    assert type(patched.lm_head(torch.ones(32))) is torch.Tensor


def test_the_weights_of_attention_can_still_be_asked_for():
    original, patched, _ = twins()
    for model in original, patched:
        model.set_attn_implementation("eager")
    for models in (original, patched), twins(attention="eager")[:2]:
        found = [model(**batch(), output_attentions=True).attentions for model in models]
        assert len(found[0]) == 2
        assert_close(*found)


def test_copies_stay_patched_and_saved_weights_load_without_us(tmp_path):
    original, patched, _ = twins()
    torch.save(patched, file := io.BytesIO())
    for twin in copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert kernels_in(assert_same_step(original, twin, batch()).loss) == 14
    assert all(weight.grad is None for weight in patched.parameters())
    patched.save_pretrained(tmp_path)
    assert "tvmops" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert kernels_in(assert_same_step(original, loaded, batch()).loss) == 0


def test_later_changes_of_the_model_are_followed():
    original, patched, _ = twins("granite", logits_scaling=4.0)
    for model in original, patched:
        torch.manual_seed(3)
        model.resize_token_embeddings(120, mean_resizing=False)
        model.config.logits_scaling, model.model.norm.variance_epsilon = 0.5, 0.3
    assert assert_same_step(original, patched, batch()).logits is None
    for model in original, patched:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert assert_same_step(original, patched, batch()).logits is not None


def test_a_model_whose_weights_are_not_loaded_yet():
    original = small()
    with torch.device("meta"):
        model = type(original)(original.config)
    assert len(patch(model).replaced) == 5
    model.to_empty(device="cpu").load_state_dict(original.state_dict())
    model.model.rotary_emb = original.model.rotary_emb
    assert assert_same_step(original, model.train(), batch()).logits is None


class NormWithEpsOutside(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, True).sqrt() + self.variance_epsilon)


class NormWithAnotherGradient(llama.LlamaRMSNorm):
    def forward(self, x):
        return (
            self.weight * x * (x.square().mean(-1, True) + self.variance_epsilon).rsqrt().detach()
        )


class ClippedSiLU(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x).clamp(max=20)


@pytest.mark.parametrize(
    ("name", "impostor"),
    [
        ("model.norm", NormWithEpsOutside(32)),
        ("model.norm", NormWithAnotherGradient(32)),
        ("model.layers.1.mlp.act_fn", ClippedSiLU()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_only_looks_like_a_part_is_left(name, impostor):
    model = small()
    model.set_submodule(name, impostor)
    report = patch(model)
    assert name in [n for reasons in report.left.values() for ns in reasons.values() for n in ns]
    assert sum(map(len, report.replaced.values())) == 11


def test_a_forward_that_another_library_has_replaced_is_left():
    model = small()
    model.model.norm.forward = torch.tanh
    assert patch(model).left["norm"] == {
        "another library has replaced its forward. Call patch before that one": ["model.norm"]
    }


def test_nothing_to_patch():
    image = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    for model in torch.nn.Linear(2, 2), transformers.ResNetModel(image):
        report = patch(model)
        assert not report and "nothing to patch" in str(report)
    assert "no model of text" in str(report)
    with pytest.raises(tvmops.InvalidArgumentError, match="patch: model is of type str"):
        patch("gpt2")


def test_a_gpu_keeps_the_librarys_kernels():
    """They stay until ours have been measured there. Fake tensors stand in for a GPU's."""
    from torch._subclasses import FakeTensorMode

    from tvmops.integrations.transformers.replacement import takes

    model = small()
    with FakeTensorMode():
        model.lm_head.weight = torch.nn.Parameter(torch.empty(97, 32, device="cuda"), False)
    report = patch(model)
    assert not report and "not been measured on cuda" in str(report)
    assert takes(torch.ones(1)) and not takes(torch.ones(1, device="meta"))


def test_cheap_results_are_computed_again_and_not_kept():
    _, patched, _ = twins()
    memories = []
    for name in "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj":
        patched.get_submodule(name).register_forward_pre_hook(
            lambda _, args: memories.append(weakref.ref(args[0].untyped_storage()))
        )
    losses = [patched(**batch()).loss]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda own: own):
        losses.append(patched(**batch()).loss)
    assert [memory() is None for memory in memories] == [True, True, False, False]
    found = (torch.autograd.grad(loss, list(patched.parameters())) for loss in losses)
    assert_close(*found, rtol=0, atol=0)


def test_changes_in_place_count():
    original, patched, _ = twins()
    for model in original, patched:
        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, y: y.mul_(2))
    assert_same_step(original, patched, batch())
    loss = patched(**batch()).loss
    patched.model.layers[1].mlp.up_proj.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_results_of_megabytes_which_malloc_places():
    sizes = {"intermediate_size": 4100, "num_hidden_layers": 1}
    original, patched, _ = twins(**sizes)
    seen = []
    patched.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.extend(x))
    assert_same_step(original, patched, batch(length=130))
    assert seen[0].data_ptr() % 64 == 0 and not seen[0].untyped_storage().resizable()
    assert tvmops.gated_activation(*seen * 2).untyped_storage().resizable()
